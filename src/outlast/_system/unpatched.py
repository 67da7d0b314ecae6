"""System calls as they were before a suite could replace them, as pyfakefs, gevent, freezegun and mocks do."""

import _socket
import functools
import io
import os
import select
import signal
import time
from typing import Any, ClassVar

_READABLE = select.POLLIN
_CLOCK_REALTIME_COARSE = 5


class real:
    """The original functions. They are in a class, since pyfakefs and freezegun search every module's globals."""

    open, close, dup, dup2, FileIO = os.open, os.close, os.dup, os.dup2, io.FileIO
    read, pread, write = os.read, os.pread, os.write
    lseek, fstat, ftruncate = os.lseek, os.fstat, os.ftruncate
    fork, getpid, waitpid, set_handler = os.fork, os.getpid, os.waitpid, staticmethod(signal.signal)
    access, listdir, readlink, stat, getcwd = os.access, os.listdir, os.readlink, os.stat, os.getcwd
    lstat, unlink, rename = os.lstat, os.unlink, os.rename
    fsdecode, normpath = staticmethod(os.fsdecode), staticmethod(os.path.normpath)
    # The clock from which Linux takes a file's times. It lags behind the exact one by some milliseconds.
    file_clock = staticmethod(functools.partial(time.clock_gettime_ns, _CLOCK_REALTIME_COARSE))
    # What stands behind these functions of `os` while a run records. A rehearsal puts its stand-ins here.
    lookups: ClassVar[dict[str, Any]] = {"stat": stat, "lstat": lstat, "access": access, "readlink": readlink}
    monotonic, sleep, time = time.monotonic, time.sleep, time.time
    poll, socketpair = select.poll, _socket.socketpair


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals, or nothing. Unlike `vars`, it does not make a lazy module import itself."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def kernel_text(path: str | os.PathLike[str], most: int = -1) -> str:
    """The text of a file in /proc or /sys, or nothing where the system lacks it or its process has gone."""
    try:
        with real.FileIO(path) as file:
            return real.fsdecode(file.read(most))
    except OSError:
        return ""


def readable(descriptors: list[int], seconds: float | None = None) -> list[int]:
    """Wait until some can be read or have been closed at the other end."""
    poll = real.poll()
    for descriptor in descriptors:
        poll.register(descriptor, _READABLE)
    return [descriptor for descriptor, _ in poll.poll(seconds and seconds * 1000)]
