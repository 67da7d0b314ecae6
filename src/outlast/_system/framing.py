"""Messages on a byte stream: each is its length, then its body. What a body means is up to the two ends."""

from collections.abc import Iterator

HEADER = 8


def frame(body: bytes) -> bytes:
    return len(body).to_bytes(HEADER) + body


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
