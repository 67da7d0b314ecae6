"""Each device's budget, the device memory that tests are expected to need, and how much a worker may keep."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from outlast._ledger.history import Known
from outlast._pytest.engine.model import Test
from outlast._pytest.engine.settings import Settings
from outlast._scheduler.model import Lease, Pool

VRAM = "vram"
_LEAST_FOR_A_WORKER = 2 << 30
_LEAST_LIMIT = 1 << 30  # a CUDA context alone takes some hundreds of megabytes
_HEADROOM = 0.9
_STEPS = 12  # so that two, three, four or six needs can fill a device


class DeviceSet(NamedTuple):
    """A machine's devices."""

    ids: Sequence[str]  # dealt round the slots; equal where they share their memory
    free: Mapping[str, int]  # by id, where it is known
    exclusive: Collection[str] = ()  # the ids of those that take only one process at a time

    @property
    def most_slots(self) -> float:
        """How many slots can be dealt a device before an exclusive one is dealt twice."""
        twice_round = [*self.ids, *self.ids]
        repeats = (
            slot
            for slot, each in enumerate(twice_round)
            if each in self.exclusive and each in twice_round[:slot]
        )
        return next(repeats, math.inf)

    @property
    def most_workers(self) -> float:
        """How many workers the devices' free memory is enough for."""
        if not self.free:
            return math.inf
        return len(set(self.ids)) * max(min(self.free.values()) // _LEAST_FOR_A_WORKER, 1)


class DevicePlan:
    def __init__(self, pool: Pool, devices: DeviceSet, settings: Settings) -> None:
        """`pool` has no devices yet."""
        self._pool = pool = replace(pool, devices=devices.ids or [""])
        self._given = settings.device_resources
        workers = Counter(map(pool.device_of, range(pool.slots)))
        self._vram: dict[str, float] = {each: devices.free[each] for each in workers if each in devices.free}
        if VRAM in self._given:
            self._vram = dict.fromkeys(workers, self._given[VRAM])
        self._shares = {device: amount / workers[device] for device, amount in self._vram.items()}
        # A budget that all devices share was chosen for the suite's markers, in whatever unit those use.
        self._budgeted = bool(self._vram) and (VRAM in self._given or VRAM not in settings.resources)
        self._crowded = False

    def set_needs(self, tests: Sequence[Test], known: Mapping[str, Known]) -> None:
        """Gives tests their learned needs, coarsely and only if it matters: a falling need replaces a worker."""
        if not self._budgeted:
            return
        share, largest = min(self._shares.values()), max(self._vram.values())
        unmarked = [test for test in tests if VRAM not in test.needs] if self._pool.slots > 1 else []
        peaks = {test: min(known[test.key].vram or 0, largest) for test in unmarked if test.key in known}
        stated = (test.needs.get(VRAM, 0) for test in tests)
        self._crowded = any(need > share for need in (*stated, *peaks.values()))
        if not self._crowded:
            return
        step = max(largest / _STEPS, 1)
        common = max((peak for peak in peaks.values() if peak <= max(share, step)), default=0)
        for test in unmarked:
            peak = peaks.get(test, 0)
            if need := common if peak <= common else min(math.ceil(peak / step) * step, largest):
                test.needs = {**test.needs, VRAM: need}

    @property
    def pool(self) -> Pool:
        """The pool with its devices' budgets. Device memory has one only if some test needs more than a share."""
        others = {name: amount for name, amount in self._given.items() if name != VRAM}
        budgets = {
            device: others | ({VRAM: self._vram[device]} if self._crowded and device in self._vram else {})
            for device in self._pool.devices
        }
        return replace(self._pool, device_budgets=budgets)

    def vram_limit(self, lease: Lease[Test]) -> float:
        """The device memory beyond which the lease's worker is replaced between two tests, or 0 for no limit."""
        if (share := self._shares.get(self._pool.device_of(lease.slot))) is None:
            return 0
        need = lease.holds.get(VRAM, 0)
        return max(need, _LEAST_LIMIT, 0 if self._crowded and need else share * _HEADROOM)
