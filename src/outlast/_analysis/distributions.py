"""The critical values that intervals need.

They are worked out here, and tested against SciPy's, so that a plain install can compare. SciPy would put NumPy into
the environment of every suite that runs under the pytest plugin, and it has no quantiles for the rank test.
"""

import functools
import itertools
import math
from statistics import NormalDist

_MOST_PAIRS = 10_000  # beyond these the normal curve serves; its tails are the wider ones
_MOST_SAMPLES = 1000
_MOST_FREEDOM = 200


@functools.cache
def rank_margin(n: int, m: int, risk: float) -> int | None:
    """The largest U at which Mann and Whitney's two-sided test rejects. None if so few samples never do."""
    if n * m > _MOST_PAIRS:
        deviation = math.sqrt(n * m * (n + m + 1) / 12)
        margin = math.floor(n * m / 2 - 0.5 + NormalDist().inv_cdf(risk / 2) * deviation)
        return margin if margin >= 0 else None
    # The orders that give each U are the coefficients of the Gaussian binomial (n + m choose n).
    n, m = sorted((n, m))
    orders = [1] + [0] * (n * m // 2)
    for i in range(1, n + 1):
        for u in range(len(orders) - 1, m + i - 1, -1):
            orders[u] -= orders[u - m - i]
        for u in range(i, len(orders)):
            orders[u] += orders[u - i]
    return _last_within(orders, math.comb(n + m, n), risk)


@functools.cache
def sign_margin(n: int, risk: float) -> int | None:
    """How many of n sorted samples to leave out at each end, for an interval round their median."""
    if n > _MOST_SAMPLES:
        return math.floor(n / 2 - 0.5 + NormalDist().inv_cdf(risk / 2) * math.sqrt(n) / 2)
    return _last_within([math.comb(n, k) for k in range(n // 2 + 1)], 2**n, risk)


def _last_within(counts: list[int], total: int, risk: float) -> int | None:
    within = sum(tail / total <= risk / 2 for tail in itertools.accumulate(counts))
    return within - 1 if within else None


@functools.cache
def student(freedom: int, risk: float) -> float:
    """The t that is exceeded, either way, with this chance."""
    freedom = min(freedom, _MOST_FREEDOM)
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < 1 - risk else (low, angle)
    return math.sqrt(freedom) * math.tan(high)


def _within(angle: float, freedom: int) -> float:
    """The chance that |t| is below sqrt(freedom) * tan(angle), which for whole degrees is a finite sum."""
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total
