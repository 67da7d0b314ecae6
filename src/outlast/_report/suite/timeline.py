"""A run by worker slot, laid out in percent of its length. Its size does not grow with the number of tests."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outlast._ledger.history import AttemptRow
from outlast._report.suite.runs import FAILING, state_of

_STEPS = 500  # across the page; what is narrower than one of them is joined to its like
_ROOM_FOR_A_NAME = 4  # percent
_MOST_LISTED = 100
_LONG_PAUSE = 60.0  # seconds, as before a run is resumed


@dataclass
class Bar:
    first: AttemptRow
    state: str
    role: str  # serial, retry or nothing
    start: float
    end: float
    count: int = 1

    @property
    def is_named(self) -> bool:
        """Whether the bar has room for some of its test's name."""
        return self.count == 1 and self.end - self.start >= _ROOM_FOR_A_NAME


@dataclass
class Lane:
    slot: int
    machine: str | None
    bars: list[Bar] = field(default_factory=list)
    replacements: list[float] = field(default_factory=list)
    workers: set[int] = field(default_factory=set)


class Timeline(NamedTuple):
    lanes: list[Lane]
    ticks: list[tuple[float, float]]  # percent, and seconds
    paused: float  # seconds that were cut out
    # With their starts: the failures and retries, and then the longest.
    listed: list[tuple[float, AttemptRow]]

    @property
    def replacements(self) -> int:
        return sum(len(lane.workers) - 1 for lane in self.lanes)


def timeline(attempts: Sequence[AttemptRow]) -> Timeline:
    ordered = sorted(attempts, key=lambda attempt: attempt.started)
    origin = ordered[0].started if ordered else 0.0
    length = paused = 0.0
    by_slot: dict[int, list[tuple[float, AttemptRow]]] = defaultdict(list)
    for attempt in ordered:
        if (pause := attempt.started - origin - paused - length) > _LONG_PAUSE:
            paused += pause
        start = attempt.started - origin - paused
        length = max(length, start + attempt.seconds)
        by_slot[attempt.slot].append((start, attempt))
    length = max(length, 0.001)
    step = 10 ** math.floor(math.log10(length / 2))
    step *= next(factor for factor in (1, 2, 5, 10) if length / (step * factor) <= 6)
    ticks = [(100 * step * count / length, step * count) for count in range(int(0.93 * length / step) + 1)]
    listed = heapq.nlargest(
        _MOST_LISTED,
        itertools.chain(*by_slot.values()),
        key=lambda each: (each[1].number > 1 or state_of(each[1]) in FAILING, each[1].seconds),
    )
    lanes = [_lane(slot, by_slot[slot], length) for slot in sorted(by_slot)]
    return Timeline(lanes, ticks, paused, sorted(listed, key=lambda each: each[0]))


def _lane(slot: int, attempts: list[tuple[float, AttemptRow]], length: float) -> Lane:
    lane, step = Lane(slot, attempts[-1][1].machine), 100 / _STEPS
    latest: dict[tuple[str, str], Bar] = {}
    for seconds, attempt in attempts:
        start, end = 100 * seconds / length, 100 * (seconds + attempt.seconds) / length
        replaces = lane.workers and attempt.worker not in lane.workers
        if replaces and (not lane.replacements or start - lane.replacements[-1] >= step):
            lane.replacements.append(start)
        lane.workers.add(attempt.worker)
        kind = state_of(attempt), "retry" if attempt.number > 1 else "serial" if attempt.serial else ""
        bar = latest.get(kind)
        if bar and end - bar.start < 2 * step:
            bar.end, bar.count = max(end, bar.end), bar.count + 1
        else:
            latest[kind] = Bar(attempt, *kind, start, end)
            lane.bars.append(latest[kind])
    lane.bars.sort(key=lambda bar: (bar.state in FAILING, bool(bar.role)))  # the rare ones are drawn on top
    return lane
