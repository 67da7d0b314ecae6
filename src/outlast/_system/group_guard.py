"""Has the kernel signal a process group when this process dies, even if nobody is left to clean up.

When one end of a pipe or socket closes, Linux signals the owner of the other end. The kernel holds the group itself
and not its number, so another that gets the number later is safe.
"""

import contextlib
import fcntl
import os
import signal
from collections.abc import Sequence
from typing import Any

from outlast._system import processes

_DEFAULT_SHELL = ["/bin/sh", "-ec"]
# On the script's first line, so that errors keep their line numbers. At the end of its input, `-e` ends the shell.
_AWAIT_GUARD = "read _; exec </dev/null; "


def signal_on_close(descriptor: int, group: int, number: int) -> None:
    """Has the kernel signal `group` when the descriptor's other end closes, or writes to it."""
    with contextlib.suppress(OSError, AttributeError):  # another system, or a sandbox, may lack it
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -group)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


class GroupGuard:
    """Signals a group when this process dies. It holds both ends of a pipe, so the group inherits nothing."""

    def __init__(self, number: int = signal.SIGKILL) -> None:
        self._ends, self._number = os.pipe(), number

    def start(self, argv: Sequence[str], **popen: Any) -> int:
        """Start a program in a session of its own, so that it does nothing unguarded. Returns its pid.

        This process may be killed before it has learned the pid, so the child sets the guard itself. That takes a
        whole fork, which doubles the cost of a trivial command. The default shell can wait for its guard instead.
        """
        # Further flags may stand before the script.
        if list(argv[:2]) != _DEFAULT_SHELL or argv[2].startswith(("-", "+")):
            return processes.start_session(argv, preexec_fn=lambda: self.watch(os.getpid()), **popen)
        read, write = os.pipe()
        try:
            waiting = [*_DEFAULT_SHELL, _AWAIT_GUARD + argv[2], *argv[3:]]
            self.watch(pid := processes.start_session(waiting, stdin=read, **popen))
            os.write(write, b"\n")
        finally:
            os.close(read)
            os.close(write)
        return pid

    def watch(self, group: int) -> None:
        for end in self._ends:
            signal_on_close(end, group, self._number)

    def signal_now(self) -> None:
        os.write(self._ends[1], b".")
        os.read(self._ends[0], 1)

    def close(self) -> None:
        for end in self._ends:
            os.close(end)
