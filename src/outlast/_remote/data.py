"""Messages as JSON. Reading one builds only plain values and the listed records, and never imports or runs anything."""

import base64
import dataclasses
import datetime
import decimal
import json
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, get_args, get_origin

from outlast._remote.wire import Garbled

_TAG = "$"
_DEEPEST = 100
_SCALARS = (int, float, str, bytes, NoneType)
_AS_THEY_ARE = frozenset((str, float, bool, type(None)))


class Form(NamedTuple):
    """How the values of a type that JSON lacks are taken apart and put together."""

    to_data: Callable[[Any], object]
    from_data: Callable[[Any], object]


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


_FORMS: dict[type, Form] = {
    **{kind: Form(list, kind) for kind in (tuple, set, frozenset)},
    **{
        kind: Form(kind.isoformat, kind.fromisoformat)
        for kind in (datetime.date, datetime.time, datetime.datetime)
    },
    dict: Form(lambda value: [list(pair) for pair in value.items()], dict),
    int: Form(hex, lambda text: int(text, 16)),  # Python refuses to write a long one in decimal
    bytes: Form(_base64, base64.b64decode),
    bytearray: Form(_base64, lambda text: bytearray(base64.b64decode(text))),
    complex: Form(repr, complex),
    decimal.Decimal: Form(str, decimal.Decimal),
    datetime.timedelta: Form(
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}


def _types_of(annotation: Any) -> tuple[type, ...]:
    """The types that a field may have, if each is a scalar or a dataclass. Other fields are not checked."""
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if not all(kind in _SCALARS or dataclasses.is_dataclass(kind) for kind in kinds):
        return ()
    return (*kinds, int) if float in kinds else kinds


def _form_of(record: type) -> Form:
    if issubclass(record, Enum):
        return Form(lambda member: member.value, record)
    fields = list(enumerate(record.__annotations__.values()))
    typed = [(place, kinds) for place, annotation in fields if (kinds := _types_of(annotation))]
    literals = [
        (place, get_args(annotation)) for place, annotation in fields if get_origin(annotation) is Literal
    ]

    def rebuild(parts: list[Any]) -> object:
        for place, kinds in typed:
            if not isinstance(parts[place], kinds):
                raise TypeError(f"field {place} of {record.__name__}")
        for place, values in literals:
            if parts[place] not in values:
                raise ValueError(f"field {place} of {record.__name__}")
        return record(*parts)

    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record)]
        return Form(lambda value: [getattr(value, name) for name in names], rebuild)
    return Form(list, rebuild)


class Codec:
    def __init__(self, records: Iterable[type] = (), forms: Mapping[type, Form] | None = None) -> None:
        """`records` are the named tuples, dataclasses and enums that may travel. Other types travel as text."""
        self._forms = _FORMS | {record: _form_of(record) for record in records} | dict(forms or {})
        self._readers = {kind.__name__: form.from_data for kind, form in self._forms.items()}
        if len(self._readers) < len(self._forms):
            raise ValueError("two types have the same name")
        self._decoder = json.JSONDecoder(object_hook=self._rebuild)

    def encode(self, message: object) -> bytes:
        """The message as one line of ASCII."""
        return json.dumps(self._plain(message, ()), separators=(",", ":"), check_circular=False).encode()

    def decode(self, data: bytes | bytearray) -> Any:
        try:
            return self._decoder.decode(data.decode())
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise Garbled(f"it sent something that is no message ({error!r:.200})") from None

    def _plain(self, value: Any, within: tuple[int, ...]) -> object:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is int and value.bit_length() < 1000):
            return value
        if len(within) > _DEEPEST or id(value) in within:
            return "..."
        within = (*within, id(value))
        if kind is list:
            return [each if type(each) in _AS_THEY_ARE else self._plain(each, within) for each in value]
        if kind is dict and _TAG not in value and all(type(key) is str for key in value):
            return {key: self._plain(each, within) for key, each in value.items()}
        if form := self._forms.get(kind):
            return {_TAG: kind.__name__, "": self._plain(form.to_data(value), within)}
        return str(value)

    def _rebuild(self, found: dict[str, Any]) -> object:
        return self._readers[found[_TAG]](found[""]) if _TAG in found else found
