"""Collecting the exit statuses of children, adopted ones included."""

import contextlib
import os
import signal
from typing import NamedTuple

from outlast._system import processes
from outlast._system.unpatched import real


class Reaped(NamedTuple):
    codes: dict[int, int]  # by pid; negative for a signal
    children_left: bool


def reap(continue_stopped: bool = False) -> Reaped:
    """Collects every child that has ended, without waiting."""
    codes, flags = {}, os.WNOHANG | os.WUNTRACED if continue_stopped else os.WNOHANG
    try:
        while (changed := real.waitpid(-1, flags))[0]:
            pid, status = changed
            if os.WIFSTOPPED(status):
                os.kill(pid, signal.SIGCONT)
            else:
                codes[pid] = os.waitstatus_to_exitcode(status)
    except ChildProcessError:
        return Reaped(codes, False)
    return Reaped(codes, True)


class Reaper:
    """Makes this process adopt its orphaned descendants. It is readable, to `select`, when a child has ended."""

    def __init__(self) -> None:
        self.adopts = processes.adopt_orphans()
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        self._handler = real.set_handler(signal.SIGCHLD, lambda *_: None)
        self._wakeup = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)

    def fileno(self) -> int:
        return self._read

    def reap(self) -> Reaped:
        with contextlib.suppress(BlockingIOError):
            real.read(self._read, 1 << 16)
        return reap()

    def close(self) -> None:
        """In a forked child: put back the signal handling from before."""
        signal.set_wakeup_fd(self._wakeup)
        real.set_handler(signal.SIGCHLD, self._handler or signal.SIG_DFL)
        real.close(self._read)
        real.close(self._write)
