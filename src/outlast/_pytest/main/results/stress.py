"""The summary's lines on --outlast-stress."""

from collections.abc import Iterator, Sequence

from outlast._analysis.rates import failure_rate_interval
from outlast._pytest.engine.events import Stressed
from outlast._system.quantities import counted

_MOST_NAMED = 10  # of the tests that never failed


def lines(results: Sequence[Stressed]) -> Iterator[str]:
    steady = [each for each in results if not each.failures]
    for test, runs, failures in results:
        if failures or len(steady) <= _MOST_NAMED:
            yield f"STRESS {test.item.nodeid} - {failures:,} of {counted(runs, 'run')} failed: {_rate(failures, runs)}"
    if len(steady) > _MOST_NAMED:
        runs = min(each.runs for each in steady)
        yield f"STRESS {len(steady):,} tests never failed, in at least {counted(runs, 'run')} each: {_rate(0, runs)}"


def _rate(failures: int, runs: int) -> str:
    low, high = failure_rate_interval(failures, runs)
    return f"{_percent(failures / runs)} (95% interval {_percent(low)} to {_percent(high)})"


def _percent(share: float) -> str:
    two_digits = float(f"{100 * share:.2g}")
    return f"{two_digits:f}".rstrip("0").rstrip(".") + "%"
