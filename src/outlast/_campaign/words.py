"""How results are put into words, the same in a sweep and in `status`."""

import re
import statistics
import time
from collections import Counter
from collections.abc import Sequence

from outlast._campaign.config.metrics import RATE_UNIT, SIZE_UNIT, TIME_UNIT, Metric
from outlast._ledger.campaign.rows import Attempt, TestCase
from outlast._system.quantities import counted, some_of

SPREAD = "Values are medians, ± the standard deviation of their n samples as a share of the mean."

_MOST_NAMED = 5


def short_hashes(text: str) -> str:
    """The text with each commit's hash at the length at which people are shown them."""
    return re.sub(r"\b([0-9a-f]{10})(?:[0-9a-f]{30}|[0-9a-f]{54})\b", r"\1", text)


def minute(seconds: float) -> str:
    """A date and time in UTC, since a report or a notice is read far from where it was written."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def spread(samples: Sequence[float]) -> float | None:
    """The coefficient of variation, where there is one."""
    if len(samples) < 2 or not (scale := max(map(abs, samples))):
        return None
    scaled = [sample / scale for sample in samples]  # so that no sum overflows
    mean = statistics.fmean(scaled)
    deviation = (sum((each - mean) ** 2 for each in scaled) / (len(scaled) - 1)) ** 0.5
    return deviation / abs(mean) if mean else None


def measure(value: float, unit: str, cv: float | None = None, samples: int = 0) -> str:
    parts = [number(value), unit, "" if cv is None else f"±{cv:.0%}", f"(n={samples})" if samples > 1 else ""]
    return " ".join(filter(None, parts))


def change(ratio: float, metric: Metric) -> str:
    """A ratio in words, such as `20% slower`."""
    higher = ratio > 1
    if metric.direction is None:
        word = "higher" if higher else "lower"
    elif SIZE_UNIT.fullmatch(metric.unit):
        word = "larger" if higher else "smaller"
    elif not metric.unit or TIME_UNIT.fullmatch(metric.unit) or RATE_UNIT.fullmatch(metric.unit):
        word = "faster" if higher == (metric.direction == "higher") else "slower"
    else:
        word = "better" if higher == (metric.direction == "higher") else "worse"
    size = abs(ratio - 1)
    return f"{size:.{int(size < 0.095)}%} {word}" if size < 1e4 else f"far {word}"


def failed_tests(cases: Sequence[TestCase]) -> str | None:
    if not (failed := [case for case in cases if case.outcome == "failed"]):
        return None
    names = some_of([f"{case.title:.100}" for case in failed], _MOST_NAMED)
    if len(failed) == 1 and failed[0].message:
        names += f" ({' '.join(failed[0].message.split()):.200})"
    return f"{len(failed):,} of {counted(len(cases), 'test')} failed: {names}"


def tally_tests(cases: Sequence[TestCase]) -> str:
    counts = Counter(case.outcome for case in cases)
    return f"tests: {', '.join(f'{count:,} {outcome}' for outcome, count in sorted(counts.items()))}"


def on_rung(outcome: str, rung: int, rungs: int) -> str:
    return f"{outcome} on rung {rung}" if rungs > 1 or rung > 1 else outcome


def describe_job(attempt: Attempt) -> str:
    words = [attempt.job_id and f"job {attempt.job_id}", attempt.waiting and f"pending: {attempt.waiting}"]
    return ", ".join(filter(None, words))
