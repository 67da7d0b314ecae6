"""Counts, sizes and durations, as users type and read them."""

import math
import re

# The parsers are imported on first use: the pytest plugin starts faster when no option needs them.


def parse_size(text: str) -> int:
    """Bytes in `512MB` or `4GiB`, in any letter case. A bare `4g` is GiB, as Slurm and Docker read it."""
    # The library alone would take "4 gorillas" for 4 GB.
    shape = re.fullmatch(r"\d+(?:\.\d+)? *(b?|[kmgtp](?:i?b|i)?)", text.strip(), re.IGNORECASE | re.ASCII)
    if not shape or len(text) > 40:
        raise ValueError(f"{text!r} is not a size such as 512MB or 4GiB")
    import humanfriendly

    return int(humanfriendly.parse_size(shape[0], binary=not shape[1].lower().endswith("b")))


def parse_duration(text: str) -> float:
    """Seconds in `90`, `1.5s`, `5m`, `1h30m` or `1d`."""
    import pytimeparse2

    pytimeparse2.disable_dateutil()
    # The library alone would guess at "1:30" (minutes or hours?) and skip a malformed number.
    shape = len(text) <= 40 and re.fullmatch(
        r"(?:\d+(?:\.\d+)? *(?:[a-z]+ *|$))+", text.strip(), re.IGNORECASE
    )
    seconds = pytimeparse2.parse(shape[0]) if shape else None
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"{text!r} is not a duration such as 90, 1.5s, 5m or 1h30m")
    return float(seconds)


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


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def format_size(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def format_duration(seconds: float) -> str:
    """In the form that `parse_duration` reads, rounded to what a person wants to know."""
    if seconds < 59.95:
        return f"{round(seconds, 2 if seconds < 10 else 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    first = next(index for index, (amount, _) in enumerate(parts) if amount)
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount)
