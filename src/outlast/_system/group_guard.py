"""Has the kernel kill a process group when this process dies, even if nobody is left to clean up.

When one end of a pipe closes, Linux signals the owner of the other end. Both ends are held here, so whichever
closes first does it, and the group inherits nothing. The kernel holds the group itself and not its number, so
another that gets the number later is safe.
"""

import fcntl
import os
import signal


class GroupGuard:
    def __init__(self) -> None:
        self._ends = os.pipe() if hasattr(fcntl, "F_SETSIG") else ()
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def watch(self, group: int) -> None:
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)

    def kill_now(self) -> None:
        """Input signals the owner too."""
        if self._ends:
            os.write(self._ends[1], b".")
            os.read(self._ends[0], 1)
