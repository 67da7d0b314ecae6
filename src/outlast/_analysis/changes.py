"""Finding steps in a history of measurements.

`level_starts` is the one detector: it says where the level changes. What counts as a step among those depends on who
asks. Soak asks again after every turn, for months, and so needs far more evidence than a report that is read once.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from outlast._analysis.intervals import FEWEST, Estimate, estimate, median

WINDOW = 100  # turns that soak looks at

_PENALTY = 8.0  # for each change of level, in variances of the noise
_SURE = 5.0  # standard errors, since a few points in a row will be alike by chance
_SOAK_RISK = 1e-4
_POOLED = 5  # points on each side, whose samples are taken together
_LARGE = 0.2
_HUGE = 2.0  # a factor that is told however noisy the history is


class Step(NamedTuple):
    first: int  # the index of the first point after it
    old: float
    new: float
    found: Estimate
    sure: bool  # or else it is only too large to keep quiet about


def level_starts(points: Sequence[Sequence[float]], threshold: float) -> list[int]:
    """The index of the first point of each level but the first. Each point is a list of samples.

    The levels are those that minimise the squared error plus a penalty for each change. There are none if the whole
    history lies within `threshold`, a fraction.
    """
    values = [median(point) for point in points]
    # A lone outlier is dropped, unless it has enough samples to be believed. This leaves a step where it is.
    smooth = [
        median(values[index - 1 : index + 2])
        if 0 < index < len(values) - 1 and len(point) < FEWEST
        else values[index]
        for index, point in enumerate(points)
    ]
    least, most = min(smooth, default=0), max(smooth, default=0)
    if most == least or most - least < threshold * min(abs(least), abs(most)):
        return []
    signal = _in_deviations(smooth, values)
    sums = [0, *accumulate(signal)]
    # For each length of the signal's head: its least cost, less its sum of squares, and where its last level starts.
    best = [(0.0, 0)]
    for end in range(1, len(signal) + 1):
        best.append(
            min(
                (best[start][0] + _PENALTY - (sums[end] - sums[start]) ** 2 / (end - start), start)
                for start in range(end)
            )
        )
    starts = [len(signal)]
    while start := best[starts[-1]][1]:
        starts.append(start)
    return starts[:0:-1]


def steps(points: Sequence[Sequence[float]], threshold: float, risk: float) -> Iterator[Step]:
    """The steps from one commit to the next, for a report. `risk` is that of a false alarm at any one commit."""
    values = [median(point) for point in points]
    starts = [
        index
        for index in level_starts(points, threshold)
        if abs(values[index] - values[index - 1]) >= threshold * abs(values[index - 1])
    ]
    bounds = [0, *starts, len(points)]
    for start, first, end in zip(bounds, starts, bounds[2:], strict=False):
        start, end = max(start, first - _POOLED), min(end, first + _POOLED)
        old, new = list(chain(*points[start:first])), list(chain(*points[first:end]))
        found = estimate(old, new, risk)
        sure = found.moved(threshold)
        # One odd commit, and the return from it, say little without enough samples.
        lasts = (end - first > 1 or end == len(points)) and (first - start > 1 or start == 0)
        large = lasts and abs(found.ratio - 1) >= max(_LARGE, threshold)
        if (sure or large) and _stands_out(values, start, first, end):
            yield Step(first, median(old), median(new), found, sure)
        elif large and not 1 / _HUGE < found.ratio < _HUGE:
            yield Step(first, median(old), median(new), found, sure=False)


def first_step(values: Sequence[float], threshold: float) -> Step | None:
    """The first step that has lasted, for soak. Each value is one turn's median, so drift counts as noise."""
    start = 0
    for first, end in pairwise([*level_starts([[value] for value in values], threshold), len(values)]):
        if first - start < FEWEST:  # a bad spell, or what is left of the step before
            start = first
            continue
        first = _start_of_step(values, start, first, end)
        old, new = values[start:first], values[first:end]
        before, after, found = median(old), median(new), estimate(old, new, _SOAK_RISK)
        # Each of its first turns is to be nearer the new level: one that is not marks a bad spell, or comes too soon.
        held = all(abs(each - after) < abs(each - before) for each in new[:FEWEST])
        if held and found.moved(threshold) and _stands_out(values, start, first, end):
            return Step(first, before, after, found, sure=True)
    return None


def _start_of_step(values: Sequence[float], start: int, first: int, end: int) -> int:
    """Where the values leave the old level for the one from `first` to `end`.

    In a steady history the first turns after a step may be a short level of their own. Were they left with the old
    level, the step would seem to come after the commit that made it.
    """
    before, after = median(values[start:first]), median(values[first:end])
    while first - start > FEWEST and abs(values[first - 1] - after) < abs(values[first - 1] - before):
        first -= 1
    return first


def _stands_out(values: Sequence[float], start: int, first: int, end: int) -> bool:
    """Whether the points from `first` to `end` differ from those before them by much more than the noise."""
    signal = _in_deviations(values, values)
    height = abs(median(signal[first:end]) - median(signal[start:first]))
    return height >= _SURE * math.sqrt(1 / (first - start) + 1 / (end - first))


def _in_deviations(values: Sequence[float], history: Sequence[float]) -> list[float]:
    """`values` on a scale on which the noise of `history` is 1."""
    size, is_positive = max(map(abs, history)), min(history) > 0

    def scaled(value: float) -> float:
        return math.log(value) if is_positive else value / size

    # Differences of neighbours show the noise, whatever steps there are. For normal noise their median is 0.95 sigma.
    # The largest is left out, or else a short history would take its one step for noise.
    differences = sorted(abs(b - a) for a, b in pairwise(map(scaled, history)))[:-1]
    noise = max(median(differences or [0]) / 0.95, 1e-4)
    return [(scaled(value) - scaled(history[0])) / noise for value in values]
