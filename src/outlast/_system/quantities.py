"""Counts, sizes and durations, as users type and read them."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_LONGEST = 40  # characters of a quantity
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_SECONDS_IN = {
    unit: seconds
    for units, seconds in {
        "ms msec msecs millis millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w wk wks week weeks": 7 * 86400,
        "mo month months": 30 * 86400,
        "y yr yrs year years": 365 * 86400,
    }.items()
    for unit in units.split()
}


def parse_size(text: str) -> int:
    """Bytes in `512MB` or `4GiB`, in any letter case. A bare `4g` is GiB, as Slurm and Docker read it."""
    found = len(text) <= _LONGEST and re.fullmatch(
        rf"({_NUMBER}) *(?:([kmgtp])(i?))?(b?)", text.strip().lower()
    )
    if not found:
        raise ValueError(f"{text!r} is not a size such as 512MB or 4GiB")
    number, prefix, binary, byte = found.groups()
    base = 1000 if byte and not binary else 1024
    return round(float(number) * int(base ** " kmgtp".index(prefix or " ")))


def parse_duration(text: str) -> float:
    """Seconds in `90`, `1.5s`, `5m`, `1h30m` or `1d`. `1:30` is refused: it may mean minutes or hours."""
    words = text.strip().lower() if len(text) <= _LONGEST else ""
    if re.fullmatch(_NUMBER, words):
        return float(words)
    part = rf"({_NUMBER}) *([a-z]+) *"
    parts = re.findall(part, words)
    if not re.fullmatch(f"(?:{part})+", words) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration such as 90, 1.5s, 5m or 1h30m")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def parse_amount(value: float | str) -> float:
    """An amount of a resource: a plain number or a size."""
    try:
        amount = float(value)
    except ValueError:
        try:
            return float(parse_size(str(value)))
        except ValueError:
            amount = math.nan
    if isinstance(value, bool) or not 0 <= amount < math.inf:
        raise ValueError(f"{value!r} is not an amount such as 2, 0.5 or 6GiB")
    return amount


class Shard(NamedTuple):
    """One of several shares of a suite or a campaign."""

    number: int  # from 1
    parts: int

    def __str__(self) -> str:
        return f"{self.number}/{self.parts}"


def parse_shard(text: str) -> Shard:
    shape = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not shape or not 1 <= int(shape[1]) <= int(shape[2]):
        raise ValueError(f"{text!r} is not I/N with I from 1 to N, such as 2/4")
    return Shard(int(shape[1]), int(shape[2]))


def some_of(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def format_size(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def format_duration(seconds: float) -> str:
    """A duration as `parse_duration` reads it, rounded to its two largest units."""
    if seconds < 59.95:
        return f"{round(seconds, 2 if seconds < 10 else 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    first = next(index for index, (amount, _) in enumerate(parts) if amount)
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount)
