"""Has the kernel signal a process group when this process dies, even if nobody is left to clean up.

When one end of a pipe or socket closes, Linux signals the owner of the other end. The kernel holds the group itself
and not its number, so another that gets the number later is safe.
"""

import contextlib
import fcntl
import os
import signal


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

    def watch(self, group: int) -> None:
        for end in self._ends:
            signal_on_close(end, group, self._number)

    def signal_now(self) -> None:
        os.write(self._ends[1], b".")
        os.read(self._ends[0], 1)

    def close(self) -> None:
        for end in self._ends:
            os.close(end)
