"""How far two sets of samples are apart, and how surely."""

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from outlast._analysis.distributions import rank_margin, sign_margin, student

RISK = 0.05  # of any false alarm in one table of comparisons
FEWEST = 3  # samples on each side, below which nothing is decided

_MOST_PAIRS = 2500  # that are listed and sorted
_LARGEST_LOG = 700.0


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    SAME = "same"
    UNSURE = "unsure"


class Estimate(NamedTuple):
    """The new samples over the old, with an interval. Unknown ends are infinite.

    Where a sample is zero or negative, each is 1 plus the difference over the old median's size.
    """

    ratio: float
    low: float
    high: float

    @property
    def differs(self) -> bool:
        return self.low > 1 or self.high < 1

    def moved(self, threshold: float) -> bool:
        """Whether the samples surely differ, and by an amount that matters."""
        return self.differs and abs(self.ratio - 1) >= threshold

    def verdict(self, better: str | None, threshold: float) -> Verdict:
        if self.moved(threshold):
            if better is None:
                return Verdict.UNSURE
            return Verdict.BETTER if (self.ratio > 1) == (better == "higher") else Verdict.WORSE
        # To find no difference is not to find that none matters.
        return Verdict.SAME if 1 - threshold <= self.low <= self.high <= 1 + threshold else Verdict.UNSURE


def median(samples: Sequence[float]) -> float:
    ordered, middle = sorted(samples), len(samples) // 2
    # Unlike `statistics.median`, this cannot overflow.
    return ordered[middle] if len(ordered) % 2 else ordered[middle - 1] / 2 + ordered[middle] / 2


def is_precise(samples: Sequence[float], precision: float) -> bool:
    """Whether the median's 95% interval lies within that fraction of it."""
    if (margin := sign_margin(len(samples), RISK)) is None:
        return False
    ordered = sorted(samples)
    middle = median(ordered)
    return max(middle - ordered[margin], ordered[-1 - margin] - middle) <= precision * abs(middle)


def estimate(old: Sequence[float], new: Sequence[float], risk: float) -> Estimate:
    """The ratio of the new samples to the old, in an interval that misses it with a chance of at most `risk`."""
    if min(min(old), min(new)) > 0:

        def step() -> float:
            return _rounding([*old, *new]) / max(min(median(old), median(new)), 1e-300)

        logs = _shift(sorted(map(math.log, old)), sorted(map(math.log, new)), risk, step)
        return Estimate(*(math.exp(each) if each < _LARGEST_LOG else math.inf for each in logs))
    scale = max(map(abs, [*old, *new])) or 1.0  # so that no difference overflows
    old_scaled, new_scaled = sorted([each / scale for each in old]), sorted([each / scale for each in new])
    shifts = _shift(old_scaled, new_scaled, risk, lambda: _rounding([*old, *new]) / scale)
    size = abs(median(old_scaled))
    return Estimate(*(1 + (each / size if size else each and each * math.inf) for each in shifts))


def _shift(
    old: list[float], new: list[float], risk: float, step: Callable[[], float]
) -> tuple[float, float, float]:
    """Hodges and Lehmann's estimate from sorted samples, the median difference of all pairs, and its interval."""
    pairs = len(old) * len(new)
    enough = min(len(old), len(new)) >= FEWEST
    margin = rank_margin(len(old), len(new), risk) if enough else None
    places = [(pairs - 1) // 2, pairs // 2, margin or 0, pairs - 1 - (margin or 0)]
    if pairs <= _MOST_PAIRS:
        differences = sorted([y - x for x in old for y in new])
        below, above, low, high = (differences[place] for place in places)
    else:
        below, above, low, high = (_nth_difference(old, new, place) for place in places)
    shift = (below + above) / 2
    if not enough:
        return shift, -math.inf, math.inf
    if margin is None:
        # Ranks alone cannot be that sure: five samples against five would never tell a factor of two.
        low, high = _welch(old, new, risk, step() if low or high else 0)
    return shift, min(low, shift), max(high, shift)


def _welch(old: list[float], new: list[float], risk: float, step: float) -> tuple[float, float]:
    """Welch's interval, which allows for samples that look steady only because they were rounded to `step`."""
    means, errors = [], []
    for side in (old, new):
        means.append(mean := statistics.fmean(side))
        variance = math.fsum([(each - mean) ** 2 for each in side]) / (len(side) - 1)
        errors.append(max(variance, min(step, 1e100) ** 2 / 4) / len(side))
    shift, error = means[1] - means[0], sum(errors)
    if error < 1e-28:  # all alike, but for the rounding of a mean
        return new[0] - old[0], new[0] - old[0]
    freedom = 1 / ((errors[0] / error) ** 2 / (len(old) - 1) + (errors[1] / error) ** 2 / (len(new) - 1))
    width = student(int(freedom + 1e-9), risk) * math.sqrt(error)
    return shift - width, shift + width


def _rounding(samples: Sequence[float]) -> float:
    """The place of the last digit that the samples were printed with."""
    return next((10.0**-digits for digits in range(10) if all(round(x, digits) == x for x in samples)), 0.0)


def _nth_difference(old: list[float], new: list[float], place: int) -> float:
    """The difference at this place in their order, found without listing the pairs, which may be billions."""
    low, high = new[0] - old[-1], new[-1] - old[0]
    for _ in range(50):
        middle = (low + high) / 2
        if sum([bisect.bisect_right(new, x + middle) for x in old]) > place:
            high = middle
        else:
            low = middle
    return round(high, 12)  # so that samples which are equal differ by nothing
