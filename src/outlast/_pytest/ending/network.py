"""Keeping a rehearsal off the network, for the rest of its process's life.

Database clients such as psycopg connect from C, with no audit event, so the kernel is asked to refuse those calls.
"""

import ctypes
import errno
import os
import platform
import signal
import struct
import sys
from collections.abc import Callable

from outlast._pytest.common import audit

# connect, sendto and sendmsg, by architecture.
_CALLS = {
    "x86_64": (42, 44, 46),
    "aarch64": (203, 206, 211),
    "riscv64": (203, 206, 211),
    "ppc64le": (328, 335, 341),
}
_LOAD_NUMBER, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _TRAP = 0x7FFF0000, 0x00030000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2


def refuse_connections(on_attempt: Callable[[], None]) -> None:
    def refuse(*_: object) -> None:
        on_attempt()
        raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))

    for event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.sendmsg"):
        audit.listen(event, refuse)
    if sys.platform == "linux" and (calls := _CALLS.get(platform.machine())):
        signal.signal(signal.SIGSYS, lambda *_: on_attempt())
        _trap(calls)


def _trap(calls: tuple[int, ...]) -> None:
    """Have these system calls raise SIGSYS in this thread and those that it starts, and not be made."""
    program = [
        (_LOAD_NUMBER, 0, 0, 0),
        *((_JUMP_IF_EQUAL, len(calls) - place, 0, call) for place, call in enumerate(calls)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _TRAP),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.prctl(_PR_SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
