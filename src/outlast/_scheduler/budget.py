"""What one pool has left: free slots and unspent resources."""

import heapq
from collections.abc import Mapping
from itertools import count

from outlast._scheduler.model import NOTHING, Pool

# Amounts are floats: without some slack, ten leases of 0.1 would not fit in 1.
_SLACK = 1 + 1e-9


class Budget:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.running = 0
        self._held = dict.fromkeys(pool.budget, 0.0)
        self._free_slots: list[int] = []
        self._unused_slots = count()
        self._warm_slot: int | None = None

    @property
    def has_slot(self) -> bool:
        return self.running < self.pool.slots

    def exceeded_by(self, needs: Mapping[str, float]) -> bool:
        return any(amount > self.pool.budget.get(name, amount) for name, amount in needs.items())

    def share(self, needs: Mapping[str, float]) -> Mapping[str, float]:
        """The part of `needs` that counts here."""
        if not needs:
            return NOTHING
        limits = self.pool.budget
        return {
            name: min(amount, limits[name]) for name, amount in needs.items() if amount and name in limits
        }

    def fits(self, share: Mapping[str, float], reserved: Mapping[str, float]) -> bool:
        return all(
            self._held[name] + reserved.get(name, 0) + amount <= self.pool.budget[name] * _SLACK
            for name, amount in share.items()
        )

    def take(self, share: Mapping[str, float]) -> int:
        """Spend `share` and a slot: the one freed last, whose executor is the likeliest to be warm."""
        self.running += 1
        for name, amount in share.items():
            self._held[name] += amount
        if self._warm_slot is not None:
            slot, self._warm_slot = self._warm_slot, None
            return slot
        return heapq.heappop(self._free_slots) if self._free_slots else next(self._unused_slots)

    def give_back(self, slot: int, share: Mapping[str, float]) -> None:
        self.running -= 1
        for name, amount in share.items():
            self._held[name] -= amount
        if not self.running:
            # Starting again from zero keeps rounding errors from adding up over months.
            self._held = dict.fromkeys(self._held, 0.0)
        if self._warm_slot is not None:
            heapq.heappush(self._free_slots, self._warm_slot)
        self._warm_slot = slot
