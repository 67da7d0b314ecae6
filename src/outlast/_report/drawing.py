"""Draws a chart as SVG. This is the only module that needs matplotlib."""

import io
import itertools
import math
import warnings
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from outlast._report.charts import Chart, Series
from outlast._system.text import visible

# Middle tones, which show on a light page and on a dark one. The style sheet has the same, for legends.
_COLOURS = ("#2f7ed8", "#d9730d", "#14a085", "#c455a8", "#8a6fe0", "#a08c1a", "#d94f4f", "#7a8694")
_MARKERS = "os^DvP*<"
_INK = "#77818c"
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "outlast",
    "text.parse_math": False,  # labels are users' text
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "ytick.left": False,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_METADATA = ("Creator", "Date", "Format", "Type")
_WIDTH, _HEIGHT, _LETTER = 360, 216, 6.7  # points
_MOST_SLANTED = 10  # labels
_CROWDED = 30  # points in a series
_WIDE = 20  # times from the least value to the most, which calls for a logarithmic scale


def draw(chart: Chart) -> str:
    # Its warnings are of glyphs that its own font lacks, but the browser sets the text.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(_WIDTH / 72, _HEIGHT / 72))
        axes = figure.subplots()
        for index, series in enumerate(chart.series):
            if not series.empty:  # the legend says so
                earlier = set(axes.get_children())
                _plot(axes, chart, index, series)
                for number, artist in enumerate(each for each in axes.get_children() if each not in earlier):
                    artist.set_gid(f"series{index}-{number}")
        (below, left, right), beside = _scale_x(axes, chart), _scale_y(axes, chart)
        # Margins by the length of the labels: a layout engine would draw everything twice.
        figure.subplots_adjust(
            max(beside, left) / _WIDTH, below / _HEIGHT, 1 - right / _WIDTH, 1 - 22 / _HEIGHT
        )
        svg = io.StringIO()
        figure.savefig(svg, format="svg", transparent=True, metadata=dict.fromkeys(_METADATA))
    drawn = svg.getvalue()
    head, _, rest = drawn[drawn.index("<svg") :].partition(">")
    return f"{head}>{_switches(len(chart.series))}{rest}"


def _switches(count: int) -> str:
    """Makes an SVG hide series by its address, as `#hide-02` does the first and third. No script can reach in."""
    digits = "".join(map(str, range(count)))
    choices = (each for size in range(1, count) for each in itertools.combinations(digits, size))
    rules = "".join(f'[id*="{each}"]:target~* [id^="series{each}-"]{{display:none}}' for each in digits)
    return f"<style>{rules}</style>" + "".join(f'<g id="hide-{"".join(each)}"/>' for each in choices)


def _plot(axes: Axes, chart: Chart, index: int, series: Series) -> None:
    colour, names = _COLOURS[index], chart.scale == "names"
    shift = (index - (len(chart.series) - 1) / 2) * 0.6 / len(chart.series) if names else 0
    crowded = len(series.points) > _CROWDED
    size = 2 if crowded else 5.5
    if not names:
        medians = [math.nan if point.median is None else point.median for point in series.points]
        line: dict[str, Any] = {"color": colour, "linewidth": 1.2}
        if crowded and len(chart.series) > 1:  # its points are too small to show their shape
            line |= {"marker": _MARKERS[index], "markersize": 6, "markevery": (3 * index, 12)}
        axes.plot([point.x for point in series.points], medians, **line)
    for place in series.steps:
        axes.axvline(place + 0.02 * index, color=colour, linestyle=":", linewidth=1, zorder=1)
    valued = [point for point in series.points if point.median is not None]
    ends = ([point.least for point in valued], [point.most for point in valued])
    axes.vlines([point.x + shift for point in valued], *ends, color=colour, linewidth=1, alpha=0.8)
    own: dict[str, Any] = {"marker": _MARKERS[index], "markersize": size}
    ring = {"marker": "o", "markersize": size + 6, "fillstyle": "none"}
    for points, style in (
        ([point for point in valued if not point.stale], own),
        ([point for point in valued if point.stale], own | {"fillstyle": "none"}),
        ([point for point in valued if point.noisy], ring),
    ):
        if points:
            places = [point.x + shift for point in points], [point.median or 0.0 for point in points]
            axes.plot(*places, linestyle="", color=colour, markeredgewidth=0.8, **style)
    # Outside the plot, where it cannot be read as a value.
    if missing := [point.x + shift for point in series.points if point.median is None]:
        above = [1.03 + 0.012 * index] * len(missing)
        where = axes.get_xaxis_transform()
        axes.plot(missing, above, "x", color=colour, markersize=5, transform=where, clip_on=False)


def _scale_x(axes: Axes, chart: Chart) -> tuple[float, float, float]:
    """Sets the x axis's scale and ticks, and returns the room that its labels need below, left and right."""
    room, left, right = 38.0, 0.0, 18.0
    places = [point.x for point in chart.points]
    least, most = min(places), max(places)
    if chart.scale == "log":
        axes.set_xscale("log")
        margin = (most / least) ** 0.05
        axes.set_xlim(least / margin, most * margin)
        axes.xaxis.set_major_formatter(FuncFormatter(_brief))
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    else:
        margin = 0.5 if chart.scale == "names" else (most - least) * 0.04 or 0.5
        axes.set_xlim(least - margin, most + margin)
    if chart.ticks:
        labels = [_label(label, 14) for _, label in chart.ticks]
        slanted: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
        tight = len(labels) * (max(map(len, labels)) + 1) > 48
        if chart.scale == "time" and len(labels) > _MOST_SLANTED:
            slanted, tight = {"rotation": 90, "fontsize": 8}, True
            room += 12
        axes.set_xticks([place for place, _ in chart.ticks], labels, **(slanted if tight else {}))
        room += tight * max(map(len, labels)) * _LETTER / 2
        if not tight:
            right = max(right, len(labels[-1]) * _LETTER / 2 - 6)
        elif slanted["rotation"] < 90:
            left = len(labels[0]) * _LETTER * 0.87 - 6
    axes.set_xlabel(_label(chart.x_label, 40))
    return room, left, right


def _scale_y(axes: Axes, chart: Chart) -> float:
    """Sets the y axis's scale and ticks, and returns the room that its labels need."""
    lower, upper = chart.bounds
    shown = [*chart.values, *chart.reach]
    shown += [each for each in (chart.reference, lower, upper) if each is not None and abs(each) < 1e300]
    least, most = min(shown), max(shown)
    if least > 1e-150 and most > _WIDE * least:
        axes.set_yscale("log")
        if most < 300 * least:  # powers of ten would be too few
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.tick_params(axis="y", which="minor", left=False)
        bottom, top = least / 1.5, most * 1.5
    else:
        # Cells are compared by size, from zero. Over time it is the change that matters.
        from_zero = chart.scale != "time" and least >= 0
        margin = max((most if from_zero else most - least) * 0.08, abs(most) * 0.01) or 1
        bottom, top = 0 if from_zero else least - margin, most + margin
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.set_ylim(bottom, top)
    axes.yaxis.set_major_formatter(FuncFormatter(_brief))
    axes.grid(axis="y", color=_INK, alpha=0.25, linewidth=0.6)
    axes.set_ylabel(_label(chart.y_label, 24))
    if chart.reference is not None:
        axes.axhline(chart.reference, color=_INK, linestyle="--", linewidth=1, zorder=1)
    if math.isfinite(lower) or math.isfinite(upper):
        axes.axhspan(max(lower, bottom), min(upper, top), color=_INK, alpha=0.13, linewidth=0, zorder=0)
    labels = [_brief(tick, None) for tick in axes.get_yticks() if bottom <= tick <= top]
    return 28 + _LETTER * max(map(len, labels), default=0)


def _label(text: str, most: int) -> str:
    """A tick's label. A long one is cut in the middle, since names along an axis often begin alike."""
    text = visible(" ".join(text.split()))
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def _brief(value: float, _position: object) -> str:
    for factor, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if factor <= abs(value) < 1000 * factor:
            return f"{value / factor:.5g}{suffix}"
    return f"{value:.5g}"
