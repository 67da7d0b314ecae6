"""A run by worker slot, laid out in percent of its length. Its size does not grow with the number of tests."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from outlast._ledger.history import AttemptRow
from outlast._report.marks import MARKS
from outlast._report.suite.runs import FAILING, state_of

T = TypeVar("T")

_STEPS = 500  # across the page; what is narrower than one of them is joined to its like
_ROOM_FOR_A_NAME = 4  # percent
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
class Totals:
    attempts: int = 0
    failed: int = 0
    seconds: float = 0.0


@dataclass
class Lane:
    slot: int
    machine: str | None
    bars: list[Bar] = field(default_factory=list)
    replacements: list[float] = field(default_factory=list)
    workers: dict[int, Totals] = field(default_factory=dict)  # by number

    @property
    def totals(self) -> Totals:
        own = self.workers.values()
        return Totals(
            sum(each.attempts for each in own),
            sum(each.failed for each in own),
            sum(each.seconds for each in own),
        )

    def signs(self, room: float) -> Iterator[tuple[float, str]]:
        """The signs of failures and retries, each with its place. Those within `room` percent share one."""
        marked = [bar for bar in self.bars if bar.role == "retry" or bar.state not in ("passed", "skipped")]
        for place, bars in _clusters([((bar.start + bar.end) / 2, bar) for bar in marked], room):
            state = next((bar.state for bar in bars if bar.state not in ("passed", "skipped")), None)
            retried = "↻" if all(bar.role == "retry" for bar in bars) else ""
            counted = [bar for bar in bars if state is None or bar.state not in ("passed", "skipped")]
            count = sum(bar.count for bar in counted)
            if len({bar.state for bar in counted}) > 1 and state:
                state = "failed"
            yield place, retried + (MARKS[state].sign if state else "") + (str(count) if count > 1 else "")

    def arrows(self, room: float) -> list[float]:
        """The places of new workers, at least `room` percent apart."""
        return [place for place, _ in _clusters([(each, each) for each in self.replacements], room)]


def _clusters(placed: list[tuple[float, T]], room: float) -> list[tuple[float, list[T]]]:
    found: list[tuple[float, list[T]]] = []
    for place, item in sorted(placed, key=lambda each: each[0]):
        if not found or place - found[-1][0] >= room:
            found.append((place, []))
        found[-1][1].append(item)
    return found


class Timeline(NamedTuple):
    lanes: list[Lane]
    ticks: list[tuple[float, float]]  # percent, and seconds
    paused: float  # seconds that were cut out
    # With their starts: the failures and retries, and then the longest.
    listed: list[tuple[float, AttemptRow]]

    @property
    def replacements(self) -> int:
        return sum(len(lane.workers) - 1 for lane in self.lanes)


def timeline(attempts: Sequence[AttemptRow], most_listed: int = 0) -> Timeline:
    ordered = sorted((each for each in attempts if not each.reused), key=lambda attempt: attempt.started)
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
        most_listed,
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
        totals = lane.workers.setdefault(attempt.worker, Totals())
        totals.attempts += 1
        totals.failed += state_of(attempt) in FAILING
        totals.seconds += attempt.seconds
        kind = state_of(attempt), "retry" if attempt.number > 1 else "serial" if attempt.serial else ""
        bar = latest.get(kind)
        if bar and end - bar.start < 2 * step:
            bar.end, bar.count = max(end, bar.end), bar.count + 1
        else:
            latest[kind] = Bar(attempt, *kind, start, end)
            lane.bars.append(latest[kind])
    lane.bars.sort(key=lambda bar: (bar.state in FAILING, bool(bar.role)))  # the rare ones are drawn on top
    return lane
