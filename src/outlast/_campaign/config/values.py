"""The plain values of a campaign file, such as durations and axis values, and how each is read from TOML."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from outlast._system.quantities import parse_amount, parse_duration


class Number(float):
    """A TOML float that remembers its spelling, so that `python = [3.10]` does not become 3.1."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "Number":
        number = cls(text)
        number.text = text.replace("_", "")
        return number


class Duration(float):
    """A length of time, in seconds."""


class Timeout(Duration):
    """A time limit. One that names a variable is endless until a cell gives that variable a value."""

    template = ""


class Amount(float):
    """An amount of a resource: a count, or bytes."""


class Value:
    """A value of an axis or of a variable. Commands see `text`, and two values are equal if that is."""

    __slots__ = ("fields", "plain", "text")

    def __init__(self, raw: str | bool | int | Number) -> None:
        self.fields: dict[str, Value] | None = None  # if it is a table
        self.plain: str | bool | int | float = raw
        if isinstance(raw, Number):
            self.text = raw.text
            self.plain = float(raw) if math.isfinite(raw) else raw.text
        else:
            self.text = str(raw).lower() if isinstance(raw, bool) else str(raw)

    @classmethod
    def of_table(cls, fields: dict[str, "Value"]) -> Self:
        value = cls(f"{{{','.join(f'{name}={fields[name].text}' for name in sorted(fields))}}}")
        value.fields = fields
        return value


class AxisValue(Value):
    """A value of an axis, which may be a table."""

    __slots__ = ()


Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Script = Annotated[str, Meta(min_length=1)]
Strings = str | list[str]  # `listed` makes a list of either
Values = Mapping[str, Value]
AxisValues = dict[str, AxisValue]


def doc(text: str) -> Meta:
    return Meta(description=text)


class Table(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


def texts(values: Values) -> dict[str, str]:
    return {name: value.text for name, value in values.items()}


def listed(strings: Strings) -> list[str]:
    return [strings] if isinstance(strings, str) else strings


def decode_custom(kind: type, raw: Any) -> Any:
    if kind is AxisValue and isinstance(raw, dict) and raw:
        return AxisValue.of_table({name: decode_custom(Value, each) for name, each in raw.items()})
    if issubclass(kind, Value) and isinstance(raw, str | int | Number):
        return kind(raw)
    if issubclass(kind, Value):
        raise TypeError("Expected a string, a number or a boolean")
    if isinstance(raw, bool) or not isinstance(raw, int | Number | str):
        raise TypeError(f"Expected a {'duration' if kind is Timeout else kind.__name__.lower()}")
    text = raw.text if isinstance(raw, Number) else str(raw)
    if kind is Timeout and "$" in text:
        timeout = Timeout(math.inf)
        timeout.template = text
        return timeout
    if issubclass(kind, Duration):
        return kind(parse_duration(text))
    if kind is Amount:
        return Amount(parse_amount(text))
    if isinstance(raw, str) or not math.isfinite(float(text)):
        raise ValueError("Expected a finite number")
    return Number.parse(text)
