"""Whether values are within their metrics' bounds: one run's, and a whole set of repeats'."""

from collections.abc import Mapping

from outlast._analysis.intervals import median
from outlast._campaign.config.job import Job
from outlast._campaign.config.metrics import Metric
from outlast._campaign.parsers.matches import breach
from outlast._system.quantities import some_of

_MOST_NAMED = 10


def breaches(job: Job, values: Mapping[str, float]) -> dict[str, str]:
    """A message for each metric whose value is out of bounds, whatever its `judge`."""
    found = ((name, value, _beyond(job.metric(name), value)) for name, value in values.items())
    return {name: f"metric {name} is {value:.10g}, {where}" for name, value, where in found if where}


def breach_of_run(job: Job, values: Mapping[str, float]) -> str | None:
    found = breaches(job, values)
    return _joined({name: found[name] for name in found if (it := job.metric(name)) and it.judge == "each"})


def breach_of_set(
    job: Job, samples: Mapping[str, list[float]], usual: Mapping[str, list[float]]
) -> str | None:
    """Why a set of repeats fails, if it does. A median is that of the samples on the `usual` rung."""
    found = {}
    for name, values in samples.items():
        metric = job.metric(name)
        if metric and metric.judge == "median":
            if where := _beyond(metric, middle := median(usual.get(name, values))):
                found[name] = f"metric {name} has the median {middle:.10g}, {where}"
        elif outside := [value for value in values if _beyond(metric, value)]:
            share = f" ({len(outside)} of {len(values)} repeats are out of bounds)"
            found[name] = breaches(job, {name: outside[-1]})[name] + (share if len(values) > 1 else "")
    return _joined(found)


def _joined(found: Mapping[str, str]) -> str | None:
    """The first message in full, and the names of the other values that are out of bounds."""
    if not found:
        return None
    first, *others = found
    return f"{found[first]}; also out of bounds: {some_of(others, _MOST_NAMED)}" if others else found[first]


def _beyond(metric: Metric | None, value: float) -> str | None:
    return breach(value, metric.bounds) if metric else None
