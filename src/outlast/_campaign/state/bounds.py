"""Whether values are within their metrics' bounds: one run's, and a whole set of repeats'."""

from collections.abc import Mapping, Sequence

from outlast._analysis.intervals import median
from outlast._campaign.config.spec import Job, Metric

_ROUNDING = 1e-12  # 100 less 10% is a little over 90 in floating point


def breaches(job: Job, values: Mapping[str, float]) -> dict[str, str]:
    """A message for each metric whose value is out of bounds, whatever its `judge`."""
    found = ((name, value, _beyond(job.metric(name), value)) for name, value in values.items())
    return {name: f"metric {name} is {value:.10g}, {where}" for name, value, where in found if where}


def breach_of_run(job: Job, values: Mapping[str, float]) -> str | None:
    for name, words in breaches(job, values).items():
        if (metric := job.metric(name)) and metric.judge == "each":
            return words
    return None


def breach_of_set(job: Job, samples: Mapping[str, Sequence[float]]) -> str | None:
    for name, values in samples.items():
        metric = job.metric(name)
        if metric and metric.judge == "median":
            if where := _beyond(metric, middle := median(values)):
                return f"metric {name} has the median {middle:.10g}, {where}"
        elif outside := [value for value in values if _beyond(metric, value)]:
            share = f" ({len(outside)} of {len(values)} repeats are out of bounds)"
            return breaches(job, {name: outside[-1]})[name] + (share if len(values) > 1 else "")
    return None


def _beyond(metric: Metric | None, value: float) -> str | None:
    if metric is None or not metric.bounded:
        return None
    least, most = metric.bounds
    if value < least - abs(least) * _ROUNDING:
        return f"below its lower bound {least:.10g}"
    if value > most + abs(most) * _ROUNDING:
        return f"above its upper bound {most:.10g}"
    return None
