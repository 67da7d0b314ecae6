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
from collections.abc import Iterator
from typing import BinaryIO

from outlast._campaign import logs

_LARGEST_PIPE = 1 << 20
# A supervisor that is leaving blocks these, and must not get them through this thread.
_SUPERVISORS_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCONT)


@contextlib.contextmanager
def logged_to(path: str, cap: logs.Cap | None = None) -> Iterator[int]:
    """Yields the descriptor to write to. On leaving, the log is whole, or this raises why it is not."""
    errors: list[OSError] = []

    def copy() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SUPERVISORS_SIGNALS)
        try:
            with open(source, "rb", buffering=0):  # closed early, the pipe stops the command
                ended = _copy(source, left, log, cap)
                while cap and not ended:
                    logs.cut(path, *cap)
                    ended = _copy(source, left, open(path, "ab"), cap)  # noqa: SIM115
        except OSError as error:
            errors.append(OSError(error.errno, error.strerror, path))

    log = open(path, "wb")  # noqa: SIM115 (`_copy` closes it)
    (source, sink), (left, leave) = os.pipe(), os.pipe()
    os.set_blocking(source, False)
    # In a thread, so that a slow disk holds up no timeout, and a command's last words are heard as it is ended.
    (copier := threading.Thread(target=copy)).start()
    try:
        yield sink
    finally:
        os.close(leave)
        copier.join()
        os.close(left)
        os.close(sink)
    if errors:
        raise errors[0]


def _copy(source: int, left: int, log: BinaryIO, cap: logs.Cap | None) -> bool:
    """Until the output has ended, or the log has grown enough to be worth cutting. Returns whether it has ended."""
    with log:
        room = max(cap.size, _LARGEST_PIPE, log.tell()) * (1 if log.tell() else 2) if cap else math.inf
        while room > 0:
            # A process that would not die may hold the pipe open, so there need never be an end of file.
            leaving = left in select.select([source, left], [], [])[0]
            with contextlib.suppress(BlockingIOError):
                room -= log.write(os.read(source, _LARGEST_PIPE))
            log.flush()
            if leaving:
                return True
    return False
