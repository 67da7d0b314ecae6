"""What one pool has left: free slots and unspent resources, in all and on each device."""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Mapping

from outlast._scheduler.model import NOTHING, Pool

# Amounts are floats: without some slack, ten leases of 0.1 would not fit in 1.
_SLACK = 1 + 1e-9


class _Account:
    """The resources of a pool, or of one of its devices."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        self.limits = limits
        self.leases = 0
        self._held = dict.fromkeys(limits, 0.0)
        self.reserved: dict[str, float] = {}

    def excess(self, needs: Mapping[str, float]) -> float:
        """By how much `needs` would not fit even if nothing were held."""
        return sum(max(amount - self.limits.get(name, amount), 0) for name, amount in needs.items())

    def fits(self, share: Mapping[str, float]) -> bool:
        return all(
            self._held[name] + self.reserved.get(name, 0) + amount <= self.limits[name] * _SLACK
            for name, amount in share.items()
            if name in self.limits
        )

    def reserve(self, share: Mapping[str, float]) -> None:
        for name in share.keys() & self.limits:
            self.reserved[name] = self.reserved.get(name, 0) + share[name]

    def count(self, share: Mapping[str, float], leases: int) -> None:
        self.leases += leases
        for name in share.keys() & self.limits:
            self._held[name] += leases * share[name]
        if not self.leases:
            # Starting again from zero keeps rounding errors from adding up over months.
            self._held = dict.fromkeys(self._held, 0.0)


class Budget:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._whole = _Account(pool.budget)
        # A pool without devices is a pool with one that has no budget.
        self._slots = Counter(map(pool.device_of, range(pool.slots))) if pool.devices else {"": math.inf}
        self._devices = {name: _Account(pool.device_budgets.get(name, NOTHING)) for name in self._slots}
        self._counted = {
            name for account in (self._whole, *self._devices.values()) for name in account.limits
        }
        self._free_slots: dict[str, list[int]] = {name: [] for name in self._slots}
        self._unused_slot = 0
        self._warm_slot: int | None = None

    @property
    def running(self) -> int:
        return self._whole.leases

    @property
    def has_slot(self) -> bool:
        return self._whole.leases < self.pool.slots

    def exceeded_by(self, needs: Mapping[str, float], processes: int = 0) -> bool:
        """Whether `needs` would not fit even if nothing ran, for one process or for each of several."""
        if processes > 1:
            return not self._idle.devices_for(needs, processes)
        return bool(self._whole.excess(needs)) or all(each.excess(needs) for each in self._devices.values())

    @functools.cached_property
    def _idle(self) -> "Budget":
        return Budget(self.pool)

    def devices_for(self, share: Mapping[str, float], processes: int) -> list[str]:
        """A device for each of several processes that hold `share` each, or none if they do not all fit now."""
        total = {name: amount * processes for name, amount in share.items()}
        if self.running + processes > self.pool.slots or not self._whole.fits(total):
            return []
        if "" in self._devices:
            return [""] * processes if self._devices[""].fits(total) else []
        roomy = sorted(self._devices_with_room(share), key=lambda name: self._devices[name].leases)
        return roomy[:processes] if len(roomy) >= processes else []

    def share(self, needs: Mapping[str, float]) -> Mapping[str, float]:
        """The part of `needs` that counts here."""
        if not needs:
            return NOTHING
        limits = self.pool.budget
        return {
            name: min(amount, limits.get(name, amount))
            for name, amount in needs.items()
            if amount and name in self._counted
        }

    def fits(self, share: Mapping[str, float]) -> bool:
        """Whether there is a slot for `share`, beside what is held and reserved."""
        return self._whole.fits(share) and bool(self._devices_with_room(share))

    def reserve(self, share: Mapping[str, float]) -> None:
        """Reserves `share` on one device. The choice ignores what is held, so it stays until that has drained."""
        self._whole.reserve(share)
        devices = self._devices.values()
        min(devices, key=lambda each: (each.excess(share), sum(each.reserved.values()))).reserve(share)

    def forget_reservations(self) -> None:
        for account in (self._whole, *self._devices.values()):
            account.reserved.clear()

    def take(self, share: Mapping[str, float], device: str | None = None) -> int:
        """Spend `share` and a slot: if it can be, the one freed last, whose executor is the likeliest to be warm."""
        # What runs alone, or is running already, need not fit.
        devices = self._devices_with_room(share) or [
            min(self._devices, key=lambda name: self._devices[name].excess(share))
        ]
        if device is not None:
            devices = [device]
        if self._warm_slot is not None and self.pool.device_of(self._warm_slot) in devices:
            slot, self._warm_slot = self._warm_slot, None
        else:
            while not (free := [self._free_slots[name] for name in devices if self._free_slots[name]]):
                self._free(self._unused_slot)
                self._unused_slot += 1
            slot = heapq.heappop(min(free))
        self._count(slot, share, 1)
        return slot

    def give_back(self, slot: int, share: Mapping[str, float]) -> None:
        self._count(slot, share, -1)
        if self._warm_slot is not None:
            self._free(self._warm_slot)
        self._warm_slot = slot

    def _devices_with_room(self, share: Mapping[str, float]) -> list[str]:
        return [
            name
            for name, each in self._devices.items()
            if each.leases < self._slots[name] and each.fits(share)
        ]

    def _free(self, slot: int) -> None:
        heapq.heappush(self._free_slots[self.pool.device_of(slot)], slot)

    def _count(self, slot: int, share: Mapping[str, float], leases: int) -> None:
        self._whole.count(share, leases)
        self._devices[self.pool.device_of(slot)].count(share, leases)
