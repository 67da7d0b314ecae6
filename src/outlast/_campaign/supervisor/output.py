"""A command's output, on its way to its log. This runs in a supervisor.

It goes through a pipe. Were the command given the file, `echo > /dev/stderr` would open that afresh and empty it.
"""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Iterator

_LARGEST_PIPE = 1 << 20
# A supervisor that is leaving blocks these, and must not get them through this thread.
_SUPERVISORS_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCONT)


@contextlib.contextmanager
def logged_to(path: str) -> Iterator[int]:
    """Yields the descriptor to write to. On leaving, the log is whole, or this raises why it is not."""
    errors: list[OSError] = []

    def copy() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SUPERVISORS_SIGNALS)
        try:
            with open(source, "rb", buffering=0), log:  # noqa: PTH123 (closed early, the pipe stops the command)
                # A process that would not die may hold the pipe open, so there need never be an end of file.
                leaving = False
                while not leaving:
                    leaving = left in select.select([source, left], [], [])[0]
                    with contextlib.suppress(BlockingIOError):
                        log.write(os.read(source, _LARGEST_PIPE))
                    log.flush()
        except OSError as error:
            errors.append(OSError(error.errno, error.strerror, path))

    log = open(path, "wb")  # noqa: PTH123, SIM115 (a supervisor does not load pathlib; `copy` closes it)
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
