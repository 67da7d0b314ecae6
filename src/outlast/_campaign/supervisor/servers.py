"""Watching the processes that a job's `setup` leaves running. This runs in a supervisor, whose children they become."""

import contextlib
import signal
import time

import psutil

from outlast._system import processes
from outlast._system.process_table import Life, stage_of_life
from outlast._system.processes import STOP_SIGNALS
from outlast._system.reaper import reap

# The signals by which a run may ask a server to stop. A shell reports each as 128 and its number.
_POLITE = (*STOP_SIGNALS, signal.SIGPIPE)
_HARMLESS = {0, *(-number for number in _POLITE), *(128 + number for number in _POLITE)}
_SETTLE = 0.1  # seconds for a shell to pass its child's death on
_LONGEST_EXIT = 10.0


class Servers:
    """The processes that are left below this one when `setup` has ended, which is when this is made."""

    def __init__(self) -> None:
        self._names = {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                self._names[process.pid] = process.name()
        self._unreaped = set(self._names)
        self._death: str | None = None

    def reaped(self, pid: int, status: int) -> None:
        if pid in self._unreaped:
            self._unreaped.remove(pid)
            if status not in _HARMLESS and self._death is None:
                how = f"{'was killed by' if status < 0 else 'ended with'} {processes.describe_exit(status)}"
                self._death = f"{self._names[pid]}, which it left running, {how} during the run"

    def death(self) -> str | None:
        """How one of them has crashed or failed, if one has. Asked when the run has ended.

        A client may see its connection close, and end, before the server's death is reported. So this waits for those
        that are on their way out.
        """
        if any(stage_of_life(pid) is not Life.RUNNING for pid in self._unreaped):
            give_up = time.monotonic() + _LONGEST_EXIT
            while Life.EXITING in map(stage_of_life, self._unreaped) and time.monotonic() < give_up:
                time.sleep(0.01)
            time.sleep(_SETTLE)
            for pid, status in reap().codes.items():
                self.reaped(pid, status)
        return self._death
