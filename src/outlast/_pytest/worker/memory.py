"""A worker's readings of its own memory, cheap enough to take for every test."""

import contextlib
import mmap
import os
import sys

import psutil

from outlast._system.unpatched import real

# A test this quick cannot touch much memory, and the peak costs ten times more to read than the size.
_QUICK = 0.005


class MemoryMeter:
    """Counts private memory only: library pages that a fork touches again are no growth."""

    def __init__(self) -> None:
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

    def growth(self) -> int:
        self._latest = self._private()
        return self._latest - self._at_start

    def peaks(self, seconds: float) -> tuple[int, int]:
        """After a test: the most that it added, and the most that the worker had grown by."""
        peak = self._latest
        if seconds > _QUICK:
            self._latest = self._private()
            peak = max(peak, self._latest, self._high_water() - self._shared)
        added, self._before_test = peak - self._before_test, self._latest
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
