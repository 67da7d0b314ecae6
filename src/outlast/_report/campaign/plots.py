"""Which charts a job's metrics make: across one of its axes, and over time."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from outlast._campaign.config.values import listed
from outlast._campaign.words import measure, spread
from outlast._report.campaign.grids import MOST_PERIODS, Axes, axes_of, grouped, in_order, label_of
from outlast._report.campaign.history import History
from outlast._report.campaign.periods import Period
from outlast._report.campaign.results import Record, is_noisy
from outlast._report.campaign.verdicts import rival_axis
from outlast._report.charts import SIGNS, Chart, Point, Series, Ticks, are_alike

_MOST_TICKS = 12
_TIME_TICKS = 30
_MOST_NAMED = 200  # cells of a series, for the filter
_LOGARITHMIC = 16  # times from the least value of an axis to the most

_Lines = list[tuple[str, list[Record]]]  # each with its label


def across(records: Sequence[Record], name: str) -> Iterator[Chart]:
    """Charts of the metrics along the axis that the job chooses, or else its longest numeric axis."""
    axes = varying(records)
    if not axes:
        return
    numeric = {axis: places for axis in axes if (places := _numbers(records, axis))}
    chosen = records[0].cell.spec.chart
    free = [axis for axis in axes if axis not in listed(chosen.series)] or list(axes)
    along = max(
        reversed([axis for axis in free if axis in numeric] or free), key=lambda axis: len(axes[axis])
    )
    along = chosen.x if chosen.x and chosen.x in axes else along
    places = numeric.get(along) or {text: float(place) for place, text in enumerate(axes[along])}
    ticks = [(place, text) for text, place in places.items()]
    if along in numeric:
        scale = "log" if is_logarithmic(places) else "linear"
        ticks = ticks if len(ticks) <= _MOST_TICKS else []
    else:
        scale, ticks = "names", ticks[:: math.ceil(len(ticks) / (2 * _MOST_TICKS))]
    others = {axis: values for axis, values in axes.items() if axis != along}
    chart = blank(records, name, along, scale, ticks)

    for rung, subtitle, lines in panels_by_rung(
        [each for each in records if along in each.cell.params], others
    ):
        series = []
        for label, line in lines:
            points = [point_of(places[it.cell.params[along].text], it.samples(name, rung)) for it in line]
            series.append(Series(label, sorted(points, key=lambda each: each.x), _ids(line)))
        yield chart._replace(subtitle=subtitle, series=series)


def over_time(
    records: Sequence[Record],
    name: str,
    history: History,
    steps: Mapping[tuple[Record, str], Sequence[Period]],
) -> Iterator[Chart]:
    periods = history.periods(records)[-MOST_PERIODS:]
    if len(periods) < 2:
        return
    places = {period: float(place) for place, period in enumerate(periods)}
    kinds = {period.kind for period in periods}
    step = math.ceil(len(periods) / _TIME_TICKS)
    labels = {period: period.name[:10] if len(kinds) == 1 else period.label for period in periods[::-step]}
    ticks = [(places[period], label) for period, label in labels.items()]
    chart = blank(records, name, " or ".join(sorted(kinds)), "time", ticks)
    for subtitle, lines in panels(records, varying(records)):
        series = []
        for label, (record,) in lines:
            moved = sorted({places[each] for each in steps.get((record, name), ()) if places.get(each)})
            points = list(_past(record, name, places, history))
            series.append(Series(label, points, _ids([record]), tuple(place - 0.5 for place in moved)))
        if len({point.x for each in series for point in each.points}) > 1:
            unit = records[0].cell.spec.unit(name)
            yield _in_percent(chart._replace(subtitle=subtitle, series=series), unit)


def _in_percent(chart: Chart, unit: str) -> Chart:
    """If a chart's series differ much in size, draws each in percent of its own first value, so that none is flat."""
    firsts = [
        next((each.median for each in series.points if each.median is not None), None)
        for series in chart.series
    ]
    known = [each for each in firsts if each is not None]
    if are_alike(known) or min(known) <= 0 or chart.reference is not None:
        return chart

    def scaled(point: Point, first: float) -> Point:
        if point.median is None:
            return point
        median, least, most = (100 * (each / first) for each in (point.median, point.least, point.most))
        return point._replace(median=median, least=least, most=most)

    series = [
        each._replace(points=[scaled(point, first) for point in each.points], base=measure(first, unit))
        if first
        else each
        for each, first in zip(chart.series, firsts, strict=True)
    ]
    return chart._replace(series=series, y_label="% of its first value")


def _ids(records: Sequence[Record]) -> tuple[str, ...]:
    return tuple(record.cell.id for record in records[:_MOST_NAMED])


def _past(record: Record, name: str, places: dict[Period, float], history: History) -> Iterator[Point]:
    unit, rung = record.cell.spec.unit(name), history.rung(record)
    for entry in history.entries[record]:
        if entry.period not in places or not (entry.passed or entry.failed or entry.need):
            continue
        comparable = not entry.need and history.results.unit_of(record.cell, entry.attempt, name) == unit
        runs = [each for each in entry.samples if comparable and each.rung == rung]
        samples = [each.values[name] for each in runs if name in each.values]
        yield point_of(places[entry.period], samples, entry.stale)


def point_of(x: float, samples: Sequence[float], stale: bool = False) -> Point:
    if not samples:
        return Point(x, None)
    return Point(x, statistics.median(samples), min(samples), max(samples), is_noisy(spread(samples)), stale)


def blank(records: Sequence[Record], name: str, along: str, scale: str, ticks: Ticks) -> Chart:
    """A chart with no series yet, holding what all the panels of one metric share."""
    metric = records[0].cell.spec.metric(name)
    assert metric
    # References may differ from cell to cell, and one line would be wrong for some.
    own = [each for record in records if (each := record.cell.spec.metric(name))]
    is_shared = all((each.reference, each.bounds) == (metric.reference, metric.bounds) for each in own)
    title, unit = f"{name} by {along}", metric.unit or name
    return Chart(
        title=title,
        subtitle="",
        x_label=along,
        y_label=unit,
        scale=scale,
        ticks=ticks,
        series=[],
        reference=metric.reference if is_shared else None,
        bounds=metric.bounds if is_shared else (-math.inf, math.inf),
    )


def panels_by_rung(records: Sequence[Record], axes: Axes) -> Iterator[tuple[int, str, _Lines]]:
    """The `panels`, once for each rung that some cell's samples are of. The rungs of a ladder do different work."""
    rungs = sorted({record.rung for record in records if record.metrics}) or [1]
    for rung in rungs:
        for subtitle, lines in panels(records, axes):
            yield rung, f"{subtitle}, rung {rung}".removeprefix(", ") if len(rungs) > 1 else subtitle, lines


def panels(records: Sequence[Record], axes: Axes) -> Iterator[tuple[str, _Lines]]:
    """Splits cells into charts. Rivals share one, with as many other axes as can be told apart."""
    chosen = [axis for axis in listed(records[0].cell.spec.chart.series) if axis in axes]
    own = chosen or [
        axis for axis in [rival_axis([record.cell for record in records])] if axis in axes and axis
    ]
    for axis in reversed(axes):
        fits = not own or math.prod(len(axes[each]) for each in [*own, axis]) <= len(SIGNS)
        if not chosen and axis not in own and fits:
            own.append(axis)
    names = sorted(axes, key=own.__contains__)
    split = len(names) - len(own)
    for panel in grouped(in_order(records, axes), names[:split]):
        lines = [(label_of(line[0], names[split:]), line) for line in grouped(panel, names[split:])]
        for start in range(0, len(lines), len(SIGNS)):
            yield label_of(panel[0], names[:split]), lines[start : start + len(SIGNS)]


def varying(records: Sequence[Record]) -> Axes:
    """The axes that tell these cells apart, including one that only some of them have."""
    return {
        axis: values
        for axis, values in axes_of(records).items()
        if len(values) > 1 or any(axis not in record.cell.params for record in records)
    }


def _numbers(records: Sequence[Record], axis: str) -> dict[str, float] | None:
    """An axis's values as numbers, or None if they are names, or versions such as 3.9 and 3.10."""
    values = {value.text: value.plain for record in records if (value := record.cell.params.get(axis))}
    places = {}
    for text, plain in values.items():
        if isinstance(plain, bool | str) or abs(plain) > 1e100 or 0 < abs(plain) < 1e-100:
            return None
        places[text] = float(plain)
    ordered = list(places.values())
    in_sequence = ordered in (sorted(ordered), sorted(ordered, reverse=True))
    as_written = in_sequence or all(isinstance(plain, int) for plain in values.values())
    return places if as_written and len(set(ordered)) == len(ordered) > 1 else None


def is_logarithmic(places: dict[str, float]) -> bool:
    """Whether the values span much, and most are near the least, as in 1, 2, 4 to 64 and unlike in 1 to 100."""
    least, most = min(places.values()), max(places.values())
    return least > 0 and most >= _LOGARITHMIC * least and statistics.median(places.values()) <= most / 3
