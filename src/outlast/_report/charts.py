"""What a chart shows."""

from typing import NamedTuple

SIGNS = "●■▲◆▼✚★◀"  # of a chart's series, in order; the style sheet and the drawing have one colour for each

Ticks = list[tuple[float, str]]

_ALIKE = 3  # times from the smallest of several to the largest, beyond which one scale would flatten it
_LARGEST = 1e150  # scaling anything larger to the picture can overflow


class Point(NamedTuple):
    x: float
    median: float | None  # None breaks the line
    least: float = 0
    most: float = 0
    noisy: bool = False
    stale: bool = False


class Series(NamedTuple):
    label: str
    points: list[Point]
    cells: tuple[str, ...] = ()  # their ids, for the filter
    steps: tuple[float, ...] = ()  # places at which it changed
    base: str = ""  # the value that counts as 100, where it is drawn in percent

    @property
    def empty(self) -> bool:
        return all(point.median is None for point in self.points)


class Chart(NamedTuple):
    title: str
    subtitle: str
    x_label: str
    y_label: str
    scale: str  # linear, log, names or time
    ticks: Ticks  # if empty, matplotlib chooses
    series: list[Series]
    reference: float | None
    bounds: tuple[float, float]
    reach: tuple[float, ...] = ()  # further values that its scale must hold, so as to share it with others

    @property
    def points(self) -> list[Point]:
        return [point for series in self.series for point in series.points]

    @property
    def values(self) -> list[float]:
        return [
            each for point in self.points if point.median is not None for each in (point.least, point.most)
        ]

    @property
    def drawable(self) -> bool:
        return bool(values := self.values) and max(map(abs, [self.reference or 0, *values])) < _LARGEST


def are_alike(sizes: list[float]) -> bool:
    return max(sizes, default=0) <= _ALIKE * min(sizes, default=0)


def on_one_scale(charts: list[Chart]) -> list[Chart]:
    """Gives charts across an axis one scale, if they are alike in size. Over time, only change matters."""
    sizes = [max(map(abs, chart.values)) for chart in charts]
    if any(chart.scale == "time" for chart in charts) or not are_alike(sizes):
        return charts
    values = [value for chart in charts for value in chart.values]
    return [chart._replace(reach=(min(values), max(values))) for chart in charts]


class Figure(NamedTuple):
    chart: Chart
    file: str

    @property
    def legend(self) -> list[tuple[str, Series]]:
        return list(zip(SIGNS, self.chart.series, strict=False))

    @property
    def notes(self) -> list[str]:
        chart = self.chart
        points = [point for series in chart.series if not series.empty for point in series.points]
        told = {
            "bars: range of repeats": any(point.least < point.most for point in points),
            "ringed: noisy": any(point.noisy for point in points),
            "hollow: earlier definition": any(point.stale for point in points),
            "✕ above: no value": any(point.median is None for point in points),
            "dotted: a change": any(series.steps for series in chart.series),
            "dashed: reference": chart.reference is not None,
            "shaded: allowed": any(abs(bound) < _LARGEST for bound in chart.bounds),
        }
        return [note for note, applies in told.items() if applies]
