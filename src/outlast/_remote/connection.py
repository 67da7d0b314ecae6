"""The agent's end of the line to its caller."""

import contextlib
import os
import sys
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from outlast._system import framing
from outlast._system.unpatched import readable, real

if TYPE_CHECKING:
    from outlast._remote.data import Codec


class Says(IntEnum):
    """The first byte of a frame to the supervisor."""

    MESSAGE = 0
    ALIVE = 1  # and from now on, the machine's heartbeat is the agent's own
    BUSY = 2  # so the supervisor is to beat for it, as it does at first


class Closed(BaseException):
    """The caller has gone."""


class Connection:
    def __init__(self, codec: "Codec") -> None:
        """Takes from `sys.argv` the two arguments that the supervisor has added."""
        self._interval, self._descriptor = float(sys.argv.pop()), int(sys.argv.pop())
        os.set_inheritable(self._descriptor, False)
        self._codec, self._frames = codec, framing.FrameReader()
        self._beaten = -self._interval

    def fileno(self) -> int:
        return self._descriptor

    def send(self, message: object) -> None:
        self._write(Says.MESSAGE, self._codec.encode(message))

    def receive(self, seconds: float) -> list[Any]:
        """Waits for messages for `seconds` at most. From then on the agent must call this often, or call `busy`."""
        if real.monotonic() - self._beaten >= self._interval:
            self._beaten = real.monotonic()
            self._write(Says.ALIVE)
        data = None
        with contextlib.suppress(OSError):
            if not readable([self._descriptor], min(seconds, self._interval)):
                return []
            data = real.read(self._descriptor, 1 << 20)
        if not data:
            raise Closed
        return list(map(self._codec.decode, self._frames.feed(data)))

    def busy(self) -> None:
        """Tells the supervisor that the agent may take any time until its next `receive`."""
        self._beaten = -self._interval
        self._write(Says.BUSY)

    def _write(self, says: Says, payload: bytes = b"") -> None:
        data = memoryview(framing.frame(bytes([says]) + payload))
        try:
            while data:
                data = data[real.write(self._descriptor, data) :]
        except OSError:
            raise Closed from None
