"""Charts of a metric whose keys are numbers, such as a latency by message size."""

import math
from collections.abc import Iterator, Sequence

from outlast._campaign.config.metrics import PEER_KEYS
from outlast._report.campaign import plots
from outlast._report.campaign.results import Record
from outlast._report.charts import Chart, Series

_MOST_TICKS = 12


def find(records: Sequence[Record], names: Sequence[str]) -> dict[str, dict[str, float]]:
    """For each of one job's metrics that makes a curve: the place of each of its values, by name."""
    job, found = records[0].cell.spec, {}
    for owner, metric in job.metrics.items():
        own = [name for name in names if metric.by and name != owner and job.owner(name) == owner]
        try:
            places = {name: float(name[len(owner) + 1 :]) for name in own}
        except ValueError:
            continue
        if len(set(places.values())) == len(places) > 1 and all(
            abs(each) < 1e100 for each in places.values()
        ):
            found[owner] = dict(sorted(places.items(), key=lambda each: each[1]))
    return found


def charts(records: Sequence[Record], owner: str, places: dict[str, float]) -> Iterator[Chart]:
    """A line for each cell."""
    by = records[0].cell.spec.metrics[owner].by or ""
    positive = {name: place for name, place in places.items() if place > 0}
    is_log = (
        by not in PEER_KEYS
        and len(places) - len(positive) <= 1
        and len(positive) > 2
        and plots.is_logarithmic(positive)
    )
    if is_log:  # a size of 0 has no place on that scale, and goes a step before the least
        places = {name: positive.get(name, min(positive.values()) / 2) for name in places}
    ticks = [(place, name[len(owner) + 1 :]) for name, place in places.items()]
    if len(ticks) > _MOST_TICKS:
        ticks = ticks[:: math.ceil(2 * len(ticks) / _MOST_TICKS)] if is_log else []
    blank = plots.blank(records, owner, by, "log" if is_log else "linear", ticks)
    if any(record.cell.spec.metrics[owner].for_keys for record in records):
        blank = blank._replace(reference=None, bounds=(-math.inf, math.inf))
    for rung, subtitle, lines in plots.panels_by_rung(records, plots.varying(records)):
        series = []
        for label, (record,) in lines:
            points = [plots.point_of(place, record.samples(name, rung)) for name, place in places.items()]
            series.append(Series(label, points, (record.cell.id,)))
        yield blank._replace(subtitle=subtitle, series=series)
