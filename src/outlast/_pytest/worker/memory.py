"""A worker's readings of its own memory and its device's, cheap enough to take for every test."""

import contextlib
import mmap
import os
import sys

import psutil

from outlast._pytest.ipc.messages import DevicePeak
from outlast._pytest.ipc.scratch import (
    CHILDREN,
    MEMORY,
    SAMPLE_REQUESTS,
    SAMPLED,
    SINCE,
    VRAM,
    VRAM_LIMIT,
    VRAM_PEAK,
    VRAM_SHARED,
    Scratch,
    waiting,
)
from outlast._system.process_table import ProcessTable
from outlast._system.unpatched import real

# A test this quick cannot touch much memory, and the peak costs ten times more to read than the size.
_QUICK = 0.005
_PATIENCE = 0.5  # seconds to wait for a sample of the device
_STALE = 3.0  # a monitor that has been silent this long is stuck in the driver


class MemoryMeter:
    """Measures a worker's growth, in private memory only: library pages that a fork touches again are none."""

    def __init__(self, row: "memoryview[float]") -> None:
        self._row = row
        self._process = self._clear = None
        if sys.platform == "linux":
            self._statm = real.open("/proc/self/statm", os.O_RDONLY)
            self._status = real.open("/proc/self/status", os.O_RDONLY)
            with contextlib.suppress(OSError):  # some sandboxes lack it
                self._clear = real.open("/proc/self/clear_refs", os.O_WRONLY)
        else:
            self._process = psutil.Process()
        self._shared = 0
        self._at_start = self._latest = self._before_test = self._private()
        row[MEMORY] = self._before_test

    def has_outgrown(self, limit: int | None) -> bool:
        """Whether the worker has grown beyond the limit, with the child processes that are still there."""
        self._latest = self._private()
        growth = self._latest - self._at_start
        if limit and growth <= limit < growth + self._row[CHILDREN]:
            # The main process saw them a moment ago, and most have ended with their test since.
            table = ProcessTable()
            table.refresh()
            children = self._row[CHILDREN] = sum(table.memory_below(real.getpid()).values())
            growth += children
        return bool(limit and growth > limit)

    def peaks(self, seconds: float) -> tuple[int, int]:
        """After a test: the most that it added to this process, and the most that the worker had grown by."""
        peak = self._latest
        if seconds > _QUICK:
            self._latest = self._private()
            peak = max(peak, self._latest, self._high_water() - self._shared)
        added, self._before_test = peak - self._before_test, self._latest
        self._row[MEMORY] = self._before_test
        return max(added, 0), max(peak - self._at_start, 0)

    def _private(self) -> int:
        if self._process:
            return int(self._process.memory_info().rss)
        _, resident, shared, _ = real.pread(self._statm, 128, 0).split(maxsplit=3)
        self._shared = int(shared) * mmap.PAGESIZE
        return int(resident) * mmap.PAGESIZE - self._shared

    def _high_water(self) -> int:
        if self._clear is None:
            return 0
        kilobytes = real.pread(self._status, 1 << 14, 0).partition(b"VmHWM:")[2].partition(b"kB")[0]
        real.write(self._clear, b"5")
        return int(kilobytes or 0) * 1024


class DeviceMeter:
    """Reads what the device monitor writes into the worker's status row, so the worker never loads NVML."""

    def __init__(self, scratch: Scratch, slot: int) -> None:
        self._row, self._requests = scratch.row(slot), scratch.folder / SAMPLE_REQUESTS
        self._held = self._cost = 0.0
        self._unanswered = 0.0  # when it last asked in vain
        # Whether this test got a sample of its own; None until that is decided.
        self._fresh: bool | None = None

    def is_over_limit(self) -> bool:
        return (
            bool(self._row[SAMPLED]) and self._is_measured() and 0 < self._row[VRAM_LIMIT] < self._row[VRAM]
        )

    def peak(self) -> DevicePeak | None:
        """After a test: the most that the worker held during it."""
        row = self._row
        if not row[SAMPLED]:
            return None
        measured = self._is_measured()
        size, shared = max(row[VRAM_PEAK], row[VRAM]), row[VRAM_SHARED]
        # What an earlier test left in a library's cache hides how much less this one needs.
        exact = bool(self._fresh) and not shared and (size > self._held or not size)
        row[VRAM_PEAK] = row[VRAM_SHARED] = 0
        self._held, self._fresh = row[VRAM], None
        return (int(size), exact) if measured else None

    def sample(self) -> float:
        """Have a sample taken at the end of a test, unless that is slow beside the test. Returns the time taken."""
        row = self._row
        if not row[SAMPLED] or self._fresh is not None:
            return 0
        asked, self._fresh = real.monotonic(), False
        if asked - row[SINCE] < max(_QUICK, 4 * self._cost) or asked - abs(row[SAMPLED]) > _STALE:
            self._cost /= 2
            return 0
        with waiting(row), contextlib.suppress(OSError):
            requests = real.open(self._requests, os.O_RDWR | os.O_NONBLOCK)
            try:
                real.write(requests, b".")
            finally:
                real.close(requests)
            while 0 < abs(row[SAMPLED]) < asked and real.monotonic() - asked < _PATIENCE:
                real.sleep(0.0002)
        self._fresh, self._cost = row[SAMPLED] >= asked, real.monotonic() - asked
        self._unanswered = 0 if self._fresh else asked
        return self._cost

    def _is_measured(self) -> bool:
        return self._row[SAMPLED] > max(real.monotonic() - _STALE, self._unanswered)
