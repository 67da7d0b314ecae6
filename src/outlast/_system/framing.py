"""Messages on a byte stream: each is its length, then its body.

Between outlast's processes on one machine a body is a pickle. Between machines it is JSON, from `_remote/data.py`.
"""

import pickle
from collections.abc import Iterator
from typing import Any

HEADER = 8


def frame(body: bytes) -> bytes:
    return len(body).to_bytes(HEADER) + body


def pack(message: object) -> bytes:
    return frame(pickle.dumps(message))


def body_size(header: bytes | bytearray) -> int:
    return int.from_bytes(header)


class FrameReader:
    """Takes a stream in pieces of any size, and gives back whole bodies."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytearray]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER and len(buffer) >= (end := HEADER + body_size(buffer[:HEADER])):
            body = buffer[HEADER:end]
            del buffer[:end]
            yield body

    def unpack(self, data: bytes) -> Iterator[Any]:
        """Like `feed`, for a stream that `pack` wrote."""
        return map(pickle.loads, self.feed(data))
