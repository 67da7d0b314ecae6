"""Hearing of an exit with status 0 while the suite is imported, which would pass for a green run.

No other process can change the status. A parent could have its own, but pytest would then not be the process that the
user started: signals would come twice or not at all, gdb would watch the wrong one, and `pytest.main` would return in
another. So the ways out are guarded from within. Only C's `_exit` and the bare system call get past.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

from outlast._system.unpatched import real

_TIME_FOR_THE_GIL = 5  # seconds


@contextlib.contextmanager
def guarded(on_exit: Callable[[], None]) -> Iterator[None]:
    """Call `on_exit` if this process, and not a fork of it, is about to exit with status 0 meanwhile."""
    pid, is_on = os.getpid(), True

    def hear(status: int) -> None:
        if is_on and status % 256 == 0 and real.getpid() == pid:
            on_exit()

    with _hearing_os_exit(hear), _hearing_c_exit(hear):
        try:
            yield
        finally:
            is_on = False


class _OsExit:
    """Stands in for `os._exit`. The suite may keep it, so like a built-in it binds to no object and can be pickled."""

    def __init__(self, hear: Callable[[int], None]) -> None:
        self._hear, self.original = hear, os._exit
        functools.update_wrapper(self, self.original)

    def __call__(self, status: int) -> None:
        if isinstance(status, int):
            self._hear(status)
        self.original(status)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.original,)


@contextlib.contextmanager
def _hearing_os_exit(hear: Callable[[int], None]) -> Iterator[None]:
    stand_in = vars(os)["_exit"] = _OsExit(hear)
    try:
        yield
    finally:
        if vars(os)["_exit"] is stand_in:  # or else the suite has put its own there
            vars(os)["_exit"] = stand_in.original


@contextlib.contextmanager
def _hearing_c_exit(hear: Callable[[int], None]) -> Iterator[None]:
    """Only glibc tells an exit handler the status, and lets one be removed."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version"):
        yield
        return
    add, run_and_remove = libc["__cxa_atexit"], libc["__cxa_finalize"]
    handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(lambda _, status: hear(status))
    key = ctypes.byref(handler)
    add(handler, None, key)
    libc["__cxa_at_quick_exit"](handler, key)
    # This runs first. A native thread that exits may never get the GIL, and the process must not hang for that.
    add(libc.alarm, ctypes.c_void_p(_TIME_FOR_THE_GIL), key)

    def remove() -> None:
        timer = signal.getitimer(signal.ITIMER_REAL)
        run_and_remove(key)
        signal.setitimer(signal.ITIMER_REAL, *timer)

    # The handler must not outlive the interpreter, which `Py_Exit`, or a fork's `sys.exit`, shuts down first.
    atexit.register(remove)
    try:
        yield
    finally:
        atexit.unregister(remove)
        remove()
