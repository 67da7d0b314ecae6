"""The scheduler's events and commands in words, for the debug log."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from outlast._scheduler.model import Lease, Unit


def describe(message: Any) -> str:
    """One line on an event or a command."""
    parts = (f"{field.name}={_brief(getattr(message, field.name))}" for field in fields(message))
    return " ".join([type(message).__name__, *parts])


def _brief(value: object) -> str:
    match value:
        case Unit():
            return str(value.payload)
        case Lease():
            terms = "quiet" if value.quiet else "exclusive" if value.exclusive else dict(value.holds)
            return f"({value.pool} slot {value.slot}: {_brief(value.units)} {terms})".replace("( ", "(")
        case Sequence() if not isinstance(value, str):
            more = f" and {len(value) - 1} more" if len(value) > 1 else ""
            return f"[{_brief(value[0])}{more}]" if value else "[]"
    return str(value)
