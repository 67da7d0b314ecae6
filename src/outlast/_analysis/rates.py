"""How often something fails, from a count of runs."""

import math
from collections.abc import Callable

_RISK = 0.05


def failure_rate_interval(failures: int, runs: int) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval. It also holds for runs that were stopped at their last failure."""
    low = _solve(lambda rate: _at_most(failures - 1, runs, rate) < 1 - _RISK / 2) if failures else 0.0
    high = _solve(lambda rate: _at_most(failures, runs, rate) < _RISK / 2) if failures < runs else 1.0
    return low, high


def chance_of_cluster(failed: int, ran: int, failures: int, tests: int) -> float:
    """The chance that this many failures or more fall to a machine with tests dealt at random: Fisher's exact test."""
    return sum(
        math.exp(_log_choose(failures, k) + _log_choose(tests - failures, ran - k) - _log_choose(tests, ran))
        for k in range(failed, min(ran, failures) + 1)
    )


def _at_most(failures: int, runs: int, rate: float) -> float:
    """The chance of no more than so many failures."""

    return sum(
        math.exp(_log_choose(runs, count) + count * math.log(rate) + (runs - count) * math.log1p(-rate))
        for count in range(failures + 1)
    )


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _solve(is_beyond: Callable[[float], bool]) -> float:
    low, high = 0.0, 1.0
    for _ in range(45):
        middle = (low + high) / 2
        low, high = (low, middle) if is_beyond(middle) else (middle, high)
    return high
