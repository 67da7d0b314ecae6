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
    __hash__ = object.__hash__  # type: ignore[assignment]  # it may stand for a key


class ShownList(Shown, list[Any]):
    __hash__ = object.__hash__  # type: ignore[assignment]


class ShownTuple(Shown, tuple[Any, ...]):
    pass


def shown(text: str) -> Shown:
    stand_in = Shown()
    stand_in.texts = text, text
    return stand_in


_DEEPEST = 20

# Nothing else is rebuilt: the main process must not import or run a test's code, nor a shared ledger's.
_ALLOWED = {
    *(
        (kind.__module__, kind.__name__)
        for kind in (*vars(messages).values(), Shown, ShownDict, ShownList, ShownTuple)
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
        texts = _texts(value)
        with contextlib.suppress(Exception):
            # The items come after the container, so that it may be among them.
            if isinstance(value, dict):
                return ShownDict, (), {"texts": texts}, None, iter(dict(value).items())
            if isinstance(value, list):
                return ShownList, (), {"texts": texts}, iter(list(value))
            if isinstance(value, tuple):
                return ShownTuple, (tuple(value),), {"texts": texts}
            for scalar in (str, int, float):
                if isinstance(value, scalar) and str(scalar(value)) == texts[0]:
                    return scalar, (texts[0],)
        return Shown, (), {"texts": texts}


def _texts(value: object) -> tuple[str, str]:
    try:
        return str(value), repr(value)
    except Exception:
        return (f"<unprintable {type(value).__name__}>",) * 2


def _shallow(value: Any, within: tuple[int, ...] = ()) -> Any:
    """A copy of a message in which whatever is odd, circular or very deep is only text."""
    if value is None or type(value) in (str, bytes, bool, int, float):
        return value
    if len(within) < _DEEPEST and id(value) not in within:
        within = (*within, id(value))
        if type(value) is dict:
            return {_shallow(key, within): _shallow(each, within) for key, each in list(value.items())}
        if type(value) in (list, tuple):
            return type(value)([_shallow(each, within) for each in value])
        if type(value).__module__ == messages.__name__:
            return value._make(_shallow(list(value), within)) if isinstance(value, tuple) else value  # type: ignore[attr-defined]
    return shown(_texts(value)[0])


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not a message")
        return super().find_class(module, name)


def pack(message: object, _buffer: type[io.BytesIO] = io.BytesIO) -> bytes:
    buffer = _buffer()
    try:
        _Packer(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    except Exception:  # too deep, or changed by a thread meanwhile
        buffer = _buffer()
        _Packer(buffer, pickle.HIGHEST_PROTOCOL).dump(_shallow(message))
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
