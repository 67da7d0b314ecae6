"""Messages as bytes. Whatever else is on a report arrives as something that prints the same."""

import contextlib
import datetime
import io
import pickle
from collections.abc import Iterator
from enum import Enum
from typing import Any

from outlast._pytest.ipc import messages
from outlast._system import framing


class Shown:
    """Stands in for a value that cannot travel, and prints as it did."""

    texts: tuple[str, str]

    def __str__(self) -> str:
        return self.texts[0]

    def __repr__(self) -> str:
        return self.texts[1]


class ShownDict(Shown, dict[Any, Any]):
    pass


class ShownList(Shown, list[Any]):
    pass


class ShownTuple(Shown, tuple[Any, ...]):
    pass


def shown(text: str) -> Shown:
    stand_in = Shown()
    stand_in.texts = text, text
    return stand_in


_CONTAINERS = {dict: ShownDict, list: ShownList, tuple: ShownTuple}

# Nothing else is rebuilt: the main process must not import or run a test's code, nor a shared ledger's.
_ALLOWED = {
    *(
        (kind.__module__, kind.__name__)
        for kind in (*vars(messages).values(), Shown, *_CONTAINERS.values())
        if isinstance(kind, type) and kind.__module__ in (messages.__name__, __name__)
    ),
    *(("builtins", name) for name in ("dict", "list", "tuple", "str", "int", "float", "complex")),
    *(("datetime", name) for name in ("date", "time", "datetime", "timedelta", "timezone")),
    ("decimal", "Decimal"),
}


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        zone = value.tzinfo if isinstance(value, datetime.datetime | datetime.time) else None
        if (kind.__module__, kind.__name__) in _ALLOWED and isinstance(zone, datetime.timezone | None):
            # Some releases of Python pickle an enum's member as a call of `getattr`.
            return (kind, (value.value,)) if isinstance(value, Enum) else NotImplemented
        try:
            texts = str(value), repr(value)
        except Exception:
            texts = (f"<unprintable {kind.__name__}>",) * 2
        with contextlib.suppress(Exception):
            for base, stand_in in _CONTAINERS.items():
                if isinstance(value, base):
                    return stand_in, (base(value),), {"texts": texts}
            for scalar in (str, int, float):
                if isinstance(value, scalar) and str(scalar(value)) == texts[0]:
                    return scalar, (texts[0],)
        return Shown, (), {"texts": texts}


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not a message")
        return super().find_class(module, name)


def pack(message: object, _buffer: type[io.BytesIO] = io.BytesIO) -> bytes:
    buffer = _buffer()
    _Packer(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


def unpack(data: bytes | bytearray) -> Any:
    return _Unpacker(io.BytesIO(data)).load()


def frame(message: object) -> bytes:
    return framing.frame(pack(message))


class Inbox:
    """Turns a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._frames = framing.FrameReader()

    def feed(self, data: bytes) -> Iterator[Any]:
        return map(unpack, self._frames.feed(data))
