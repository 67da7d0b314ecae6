"""Noticing a session that cannot be started a second time, and saying what to do about it."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

from outlast._pytest.common.descriptors import loaded_code
from outlast._system import processes
from outlast._system.process_table import page_faults

CURE = (
    "Workers that are not forked start the session again, which fails if start-up takes something that exists only "
    "once, such as a port, a lock or a rank of mpiexec. Take it in a fixture that --outlast-share-fixture names, or "
    "run in one process with --outlast-jobs 1 --outlast-recycle never"
)
_RANKS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")  # as the launchers of MPI set them
_LOOK_EVERY = 0.5  # seconds
_LEAST_PATIENCE = 4.0


def has_taken_a_rank() -> bool:
    """Whether this process has joined an MPI job. A worker that tries to join as the same rank hangs the whole job."""
    if not any(name in os.environ for name in _RANKS):
        return False
    initialised = ctypes.c_int()
    for library in loaded_code():
        if Path(library).name.startswith("libmpi") and not initialised:
            with contextlib.suppress(OSError, AttributeError):
                ctypes.CDLL(library).MPI_Initialized(ctypes.byref(initialised))
    return bool(initialised)


class Stall:
    """Tells a start that waits, asleep or spinning, from one at work, which touches new memory all the time."""

    def __init__(self, first_start: float) -> None:
        """`first_start` is the seconds that this process took to start and collect."""
        self.patience = _LEAST_PATIENCE + 2 * first_start
        self.reset()

    def reset(self) -> None:
        self._faults = -1
        self._looked = self._moved = time.monotonic()

    def is_stalled(self, root: int) -> bool:
        """Whether this process and all below it have stood still for too long."""
        now = time.monotonic()
        if now - self._looked >= _LOOK_EVERY:
            faults = sum(map(page_faults, [root, *(each.pid for each in processes.descendants(root))]))
            # Time in which we did not look, as after Ctrl-Z, does not count. Nor does a system that has no count.
            if faults != self._faults or not faults or now - self._looked > 4 * _LOOK_EVERY:
                self._faults, self._moved = faults, now
            self._looked = now
        return self._looked - self._moved > self.patience
