"""System calls as they were before a suite could replace them, as pyfakefs, eventlet, freezegun and mocks do."""

import _socket
import io
import os
import select
import time

_READABLE = select.POLLIN


class real:
    """Attributes of a class, since pyfakefs and freezegun also search every module's globals."""

    close, fstat, ftruncate, getpid = os.close, os.fstat, os.ftruncate, os.getpid
    dup, dup2, lseek, open, pread, read, write = (
        os.dup,
        os.dup2,
        os.lseek,
        os.open,
        os.pread,
        os.read,
        os.write,
    )
    waitpid, FileIO = os.waitpid, io.FileIO
    monotonic, sleep = time.monotonic, time.sleep
    poll, socketpair = select.poll, _socket.socketpair


def readable(descriptors: list[int], seconds: float | None = None) -> list[int]:
    """Wait until some can be read or have been closed at the other end."""
    poll = real.poll()
    for descriptor in descriptors:
        poll.register(descriptor, _READABLE)
    return [descriptor for descriptor, _ in poll.poll(seconds and seconds * 1000)]
