"""A command's output, on its way to its log. This runs in a supervisor.

It goes through a pipe. Were the command given the file, `echo > /dev/stderr` would open that afresh and empty it.
"""

# ruff: noqa: PTH123 (a supervisor does not load pathlib)
import contextlib
import math
import os
import select
import signal
import threading
from typing import BinaryIO

from outlast._campaign import logs
from outlast._system.processes import STOP_SIGNALS

_LARGEST_PIPE = 1 << 20
# A supervisor that is leaving blocks these, and must not get them through this thread.
_SUPERVISORS_SIGNALS = (*STOP_SIGNALS, signal.SIGCONT)


class Log:
    """A log that commands write through `sink`. After `close` the file is whole, or that raises why it is not."""

    def __init__(self, path: str, cap: logs.Cap | None) -> None:
        self._path, self._cap = path, cap
        self._file = open(path, "wb")  # noqa: SIM115 (`_copy` closes it)
        self._source, self.sink = os.pipe()
        os.set_blocking(self._source, False)
        self._copier: threading.Thread | None = None
        self._error: OSError | None = None

    def fileno(self) -> int:
        """A descriptor that is readable once there is output to `follow`."""
        return self._source

    @property
    def is_followed(self) -> bool:
        return self._copier is not None

    def follow(self) -> None:
        """Copies the output in a thread, so that a slow disk holds up no timeout, and last words are not lost.

        A command that has ended before this is called needs none, which is a fifth of what a trivial one costs.
        """
        if self._copier is None:
            self._left, self._leave = os.pipe()
            self._copier = threading.Thread(target=self._copy_all)
            self._copier.start()

    def close(self) -> None:
        if self._copier:
            os.close(self._leave)
            self._copier.join()
            os.close(self._left)
        else:
            self._copy_all()
        os.close(self.sink)
        if self._error:
            raise self._error

    def _copy_all(self) -> None:
        if left := self._left if self._copier else None:
            signal.pthread_sigmask(signal.SIG_BLOCK, _SUPERVISORS_SIGNALS)
        try:
            with open(self._source, "rb", buffering=0):  # closed early, the pipe stops the command
                ended = _copy(self._source, left, self._file, self._cap)
                while self._cap and not ended:
                    logs.cut(self._path, *self._cap)
                    ended = _copy(self._source, left, open(self._path, "ab"), self._cap)  # noqa: SIM115
        except OSError as error:
            self._error = OSError(error.errno, error.strerror, self._path)


def _copy(source: int, left: int | None, log: BinaryIO, cap: logs.Cap | None) -> bool:
    """Copies output until it ends, or the log has grown enough to be worth cutting. Returns whether it ended."""
    with log:
        room = max(cap.size, _LARGEST_PIPE, log.tell()) * (1 if log.tell() else 2) if cap else math.inf
        while room > 0:
            # A process that would not die may hold the pipe open, so there need never be an end of file.
            leaving = left is None or left in select.select([source, left], [], [])[0]
            with contextlib.suppress(BlockingIOError):
                room -= log.write(os.read(source, _LARGEST_PIPE))
            log.flush()
            if leaving:
                return True
    return False
