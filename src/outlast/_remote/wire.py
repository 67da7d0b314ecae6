"""The bytes between the relay and a supervisor: lines of ASCII, since engines buffer by the line.

Others write to the same stream: login scripts, their background jobs, and the engine. So each of our lines bears a
mark, and the rest is chatter. Its checksum covers all our lines so far, and so also shows when one has gone missing.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from enum import Enum

LONGEST = 256 << 20  # bytes in a line
_LONGEST_CHATTER = 1 << 16
_MARK = b"@outlast:"
_HEAD = len(_MARK) + 8


class Garbled(Exception):
    """Nothing more from this stream can be believed."""


class Kind(bytes, Enum):
    HELLO = b"h"  # the supervisor's first line, [version, name]. No release may change its form
    START = b"s"  # the relay's first line: the agent to start
    MESSAGE = b"m"
    OUTPUT = b"o"  # what the agent has printed
    HEARTBEAT = b"b"
    EXIT = b"x"  # the supervisor's last line: [whether the agent ended well, how it ended]
    CHATTER = b"c"  # no line of ours


def to_json(value: object) -> bytes:
    return json.dumps(value).encode()


class Outbox:
    """Bytes on their way to a descriptor. It never blocks, and drops them if nobody is there to read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.unsent = bytearray()
        os.set_blocking(descriptor, False)

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: os.write(self.descriptor, self.unsent[: 1 << 17])]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()


class Writer(Outbox):
    _checksum = 0

    def send(self, kind: Kind, payload: bytes | bytearray = b"") -> None:
        body = kind.value + payload
        self._checksum = zlib.crc32(body, self._checksum)
        self.unsent += b"%b%08x%b\n" % (_MARK, self._checksum, body)


class Reader:
    def __init__(self, longest: int = LONGEST) -> None:
        self._longest = longest
        self._partial = bytearray()
        self._checksum = 0

    @property
    def in_a_line(self) -> bool:
        """Whether one of our lines is on its way."""
        return self._partial.startswith(_MARK)

    def feed(self, data: bytes) -> Iterator[tuple[Kind, bytes]]:
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._partial = bytes(self._partial + end), bytearray()
            # A login script may leave its last line unfinished.
            chatter, mark, ours = line.partition(_MARK)
            if chatter.strip():
                yield Kind.CHATTER, chatter
            if mark:
                yield self._check(ours.removesuffix(b"\r"))
        self._partial += rest
        if not self.in_a_line:
            start = self._partial.find(_MARK)
            if start > 0 or len(self._partial) > _LONGEST_CHATTER:
                cut = start if start > 0 else -len(_MARK)
                yield Kind.CHATTER, bytes(self._partial[:cut])
                del self._partial[:cut]
        elif len(self._partial) > _HEAD + self._longest:
            raise Garbled(f"it sent a message of more than {self._longest} bytes")

    def _check(self, line: bytes) -> tuple[Kind, bytes]:
        self._checksum = zlib.crc32(line[8:], self._checksum)
        if line[:8] == b"%08x" % self._checksum:
            with contextlib.suppress(ValueError):
                return Kind(line[8:9]), line[9:]
        raise Garbled("a message was damaged or lost on its way; does something else write to its output?")


def read(descriptor: int) -> bytes | None:
    """Reads what a descriptor holds now, which may be nothing. Returns None at its end."""
    try:
        return os.read(descriptor, 1 << 20) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None
