"""Finding a step in a metric's history. Only this needs ruptures, which takes a second or two to import."""

import importlib.util
import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from outlast._analysis.intervals import FEWEST, estimate, median

WINDOW = 100  # turns that are looked at

_RISK = 1e-4
# A history is looked at after every turn, for months, and a few turns in a row will be alike by chance.
_SURE = 5.0  # standard errors
_PENALTY = 8.0  # for each step, in variances of the noise


class Step(NamedTuple):
    first: int  # the index of the first value after it
    old: float
    new: float


def is_available() -> bool:
    return importlib.util.find_spec("ruptures") is not None


def could_hold_step(values: Sequence[float], threshold: float) -> bool:
    """Quick, and needs no library."""
    if len(values) < 2 * FEWEST:
        return False
    least, most = min(smooth := _smooth(values)), max(smooth)
    return most > least and most - least >= threshold * min(abs(least), abs(most))


def first_step(values: Sequence[float], threshold: float) -> Step | None:
    """Each value is one turn's median, so that the drift between turns counts as noise."""
    if not could_hold_step(values, threshold):
        return None
    signal = _in_deviations(values)
    start = 0
    for index, end in pairwise(_segments(signal)):
        if index - start < FEWEST:  # a bad spell, or what is left of the step before
            start = index
            continue
        old, new = values[start:index], values[index:end]
        before, after = median(old), median(new)
        # Each of its first turns is to be nearer the new level: one that is not marks a bad spell, or comes too soon.
        held = all(abs(each - after) < abs(each - before) for each in new[:FEWEST])
        height = abs(median(signal[index:end]) - median(signal[start:index]))
        stands_out = height >= _SURE * math.sqrt(1 / len(old) + 1 / len(new))
        if held and stands_out and estimate(old, new, _RISK).moved(threshold):
            return Step(index, before, after)
    return None


def _smooth(values: Sequence[float]) -> list[float]:
    """A running median of three, which drops a lone outlier and leaves a step where it is."""
    inner = [median(values[index - 1 : index + 2]) for index in range(1, len(values) - 1)]
    return [inner[0], *inner, inner[-1]]


def _in_deviations(values: Sequence[float]) -> list[float]:
    """On a scale on which the noise is 1."""
    scale = max(map(abs, values))
    signal = [math.log(each) for each in values] if min(values) > 0 else [each / scale for each in values]
    # Differences of neighbours show the noise, whatever steps there are. For normal noise their median is 0.95 sigma.
    noise = max(statistics.median(abs(b - a) for a, b in pairwise(signal)) / 0.95, 1e-4)
    return [(each - signal[0]) / noise for each in signal]


def _segments(signal: Sequence[float]) -> list[int]:
    """Where each level ends."""
    import numpy
    import ruptures

    search = ruptures.KernelCPD(kernel="linear", min_size=2).fit(numpy.array(_smooth(signal)))
    return [int(end) for end in search.predict(pen=_PENALTY)]
