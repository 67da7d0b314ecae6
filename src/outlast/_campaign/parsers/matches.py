"""From the matches of a metric's pattern to its values: one, or one for each key."""

import math
import re
from array import array
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from outlast._campaign.parsers.numbers import parse_number

MOST_KEYS = 100_000  # of one metric
ROUNDING = 1e-12  # 100 less 10% is a little over 90 in floating point

Bounds = tuple[float, float]

_NOT_FINITE = re.compile(r"\s*[+-]?(nan|inf|infinity)\s*", re.IGNORECASE)


class MetricPattern(NamedTuple):
    """The keys of a metric that say how it is read from a log."""

    pattern: str
    decimal: str | None = None
    by: str | None = None
    pick: str | None = None
    # What the matches before the last must be within: by key, and under None for any other. Empty if they do not count.
    bounds: Mapping[str | None, Bounds] = {}


class NoValue(Exception):
    """The matches give the metric no value that can be trusted."""


def breach(value: float, bounds: Bounds) -> str | None:
    """Words for how a value is out of bounds, if it is."""
    least, most = bounds
    if value < least - abs(least) * ROUNDING:
        return f"below its lower bound {least:.10g}"
    if value > most + abs(most) * ROUNDING:
        return f"above its upper bound {most:.10g}"
    return None


def shorten(line: str) -> str:
    line = line.strip()
    return line if len(line) <= 300 else f"{line[:300]}..."


class _OfKey:
    """What is kept of one key's matches. Only a median takes memory for each."""

    def __init__(self, text: str) -> None:
        self.count = 0
        self.text = text  # the match that gives the value, or one that is no number and so spoils it
        self.numbers = array("d")
        self.stray: str | None = None  # words for the first match that is out of bounds


class Matches:
    """Takes a log's lines, and gives one metric's values."""

    def __init__(self, name: str, wanted: MetricPattern) -> None:
        self._name, self._wanted, self._pattern = name, wanted, re.compile(wanted.pattern)
        has_name = "value" in self._pattern.groupindex and (wanted.by or wanted.pick)
        self._group = "value" if has_name else 1
        self._keys: dict[str | None, _OfKey] = {}

    def add(self, lines: list[str]) -> None:
        wanted, pattern = self._wanted, self._pattern
        if wanted.by or wanted.pick or wanted.bounds:
            matching = list(filter(pattern.search, lines))
        else:
            last = next(filter(pattern.search, reversed(lines)), None)
            matching = [] if last is None else [last]
        for line in matching:
            for match in pattern.finditer(line):
                if len(self._keys) <= MOST_KEYS:
                    key = (match[wanted.by] or "").strip() if wanted.by else None
                    self._take(key, match[self._group] or "", line)

    def values(self) -> Iterator[tuple[str, float]]:
        if not self._keys:
            raise NoValue(f"metric {self._name} is missing: no line matches '{self._wanted.pattern}'")
        if len(self._keys) > MOST_KEYS:
            raise NoValue(f"metric {self._name} has over {MOST_KEYS:,} values of `{self._wanted.by}`")
        for key, own in self._keys.items():
            name = self._name if key is None else f"{self._name}:{key}"
            try:
                value = parse_number(own.text, self._wanted.decimal)
            except ValueError as error:
                raise NoValue(f"metric {name} is '{shorten(own.text)}', {error}") from None
            if own.numbers:
                ordered = sorted(own.numbers)
                value = ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2
            # If the last is out of bounds too, it is an ordinary sample, and fails as one.
            if own.stray and not breach(value, self._bounds(key)):
                remedy = "`pick`" if self._wanted.by else "`by` or `pick`"
                found = f"metric {name} matches {own.count:,} times, and {own.stray}"
                raise NoValue(f"{found}; say which count with {remedy}")
            yield name, value

    def _take(self, key: str | None, text: str, line: str) -> None:
        pick = self._wanted.pick
        if (own := self._keys.get(key)) is None:
            own = self._keys[key] = _OfKey(text)
        own.count += 1
        if pick in (None, "last"):
            own.text = text
            if self._wanted.bounds and not own.stray and (how := self._how_stray(key, text)):
                own.stray = f"one is {how}, in '{shorten(line)}'"
        elif pick != "first":
            if (number := self._number(text)) is None:
                own.text = text
            elif pick == "median":
                own.numbers.append(number)
            elif (best := self._number(own.text)) is not None and (number < best) == (pick == "least"):
                own.text = text

    def _how_stray(self, key: str | None, text: str) -> str | None:
        if (number := self._number(text)) is not None:
            return breach(number, self._bounds(key))
        # Any other text may be a table's heading.
        return "not a finite number" if _NOT_FINITE.fullmatch(text) else None

    def _bounds(self, key: str | None) -> Bounds:
        bounds = self._wanted.bounds
        return bounds.get(key) or bounds.get(None, (-math.inf, math.inf))

    def _number(self, text: str) -> float | None:
        try:
            return parse_number(text, self._wanted.decimal)
        except ValueError:
            return None
