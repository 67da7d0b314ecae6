"""A job's cells laid out in rows and columns: by their axes, and over time."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from outlast._report.campaign.history import Entry, History
from outlast._report.campaign.periods import Period
from outlast._report.campaign.results import Record
from outlast._report.marks import Mark
from outlast._system.grouping import grouped_by

MOST_PERIODS = 120

_ROOMY = 12  # columns, up to which a tile has words
_MOST_CHOICES = 100  # values of an axis, in a filter
_MOST_COLUMNS = 128
_MOST_GAPS = 4  # for each cell; `include` can make a matrix that is nearly all gaps

Axes = dict[str, list[str]]


def axes_of(records: Iterable[Record]) -> Axes:
    """Each axis with its values, in the order written."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for record in records:
        for axis, value in record.cell.params.items():
            found[axis][value.text] = None
    return {axis: list(values) for axis, values in found.items()}


def key_of(record: Record, axes: Iterable[str]) -> tuple[str | None, ...]:
    params = record.cell.params
    return tuple([params[axis].text if axis in params else None for axis in axes])


def label_of(record: Record, axes: Iterable[str]) -> str:
    params = record.cell.params
    return ", ".join([f"{axis}={params[axis].text}" for axis in axes if axis in params])


def grouped(records: Iterable[Record], axes: Sequence[str]) -> list[list[Record]]:
    return list(grouped_by(records, lambda record: key_of(record, axes)).values())


def in_order(records: Sequence[Record], axes: Axes) -> list[Record]:
    """The records, sorted so that cells with the same values are together, even those from `include`."""
    places = {axis: {text: place for place, text in enumerate(texts)} for axis, texts in axes.items()}

    def place(record: Record) -> list[int]:
        key = zip(axes, key_of(record, axes), strict=True)
        return [-1 if text is None else places[axis][text] for axis, text in key]

    return sorted(records, key=place)


class Matrix(NamedTuple):
    row_axes: list[str]
    column_axis: str | None  # without one, the cells simply follow each other
    columns: list[str | None]
    rows: list[tuple[tuple[str | None, ...], list[Record | None]]]

    @property
    def dense(self) -> bool:
        return len(self.columns) > _ROOMY


def matrix(records: Sequence[Record]) -> Matrix:
    axes = axes_of(records)
    records = in_order(records, axes)
    varying = [axis for axis in reversed(axes) if 1 < len(axes[axis]) <= _MOST_COLUMNS]
    for across in sorted(varying, key=lambda axis: len(axes[axis]) > _ROOMY):
        down = [axis for axis in axes if axis != across]
        columns: list[str | None] = [*axes[across]]
        if any(across not in record.cell.params for record in records):
            columns.append(None)
        groups = grouped(records, down)
        if len(groups) * len(columns) <= (1 + _MOST_GAPS) * len(records) and (down or len(columns) <= _ROOMY):
            rows = []
            for group in groups:
                by_column = {key_of(record, [across])[0]: record for record in group}
                rows.append((key_of(group[0], down), [by_column.get(column) for column in columns]))
            return Matrix(down, across, columns, rows)
    return Matrix(list(axes), None, [], [((), [*records])])


class Strip(NamedTuple):
    record: Record
    label: str
    entries: list[Entry | None]  # one for each period


class Timetable(NamedTuple):
    periods: list[Period]
    groups: list[tuple[str, list[Strip]]]
    legend: list[Mark]
    periods_left_out: int
    cells_left_out: int

    @property
    def tables(self) -> list[list[tuple[str, list[Strip]]]]:
        """The table's groups of rows, side by side if the history is short."""
        return [[group] for group in self.groups] if len(self.periods) <= _ROOMY else [self.groups]


def timetable(records: Sequence[Record], history: History, most_marks: int) -> Timetable | None:
    """The cells' results over time, or None without a history. If not all fit, those with trouble are shown."""
    every = history.periods(records)
    if not every or (len(every) == 1 and every[0].kind != "commit"):
        return None
    periods = every[-MOST_PERIODS:]

    def untroubled(record: Record) -> bool:
        recent = (entry for entry in history.entries[record] if entry.period.index >= periods[0].index)
        return all(entry.mark.style in ("passed", "stale") for entry in recent)

    axes = axes_of(records)
    records = [record for record in records if history.entries[record]]
    chosen = in_order(sorted(records, key=untroubled)[: max(1, most_marks // (len(periods) + 4))], axes)
    varying = [axis for axis, values in axes.items() if len(values) > 1] or list(axes)
    shared, own = (varying[:1], varying[1:]) if len(varying) > 1 else ([], varying)
    groups = []
    legend: set[Mark] = set()
    for group in grouped(chosen, shared):
        strips = []
        for record in group:
            by_period = {entry.period: entry for entry in history.entries[record]}
            entries = [by_period.get(period) for period in periods]
            legend.update(entry.mark for entry in entries if entry)
            strips.append(Strip(record, label_of(record, own) or record.cell.id, entries))
        groups.append((label_of(group[0], shared), strips))
    marks = sorted(legend, key=lambda mark: (not mark.words.startswith("passed"), mark.words))
    return Timetable(periods, groups, marks, len(every) - len(periods), len(records) - len(chosen))


class Tags:
    """The words by which a page's script filters cells: a cell's state, `flaky`, and one for each of its values."""

    def __init__(self, records: Sequence[Record]) -> None:
        axes = axes_of(records).items()
        numbers = itertools.count()
        self.choices = {
            axis: {text: f"v{next(numbers)}" for text in texts}
            for axis, texts in axes
            if 1 < len(texts) <= _MOST_CHOICES
        }

    def of(self, record: Record) -> str:
        params, choices = record.cell.params, self.choices
        own = [choices[axis].get(value.text, "") for axis, value in params.items() if axis in choices]
        flaky = ["flaky"] if record.is_flaky else []
        return " ".join([record.status.state, *flaky, *own])

    def of_any(self, cells: Iterable[str], by_id: Mapping[str, Record]) -> str:
        return " ".join(dict.fromkeys(tag for cell in cells for tag in self.of(by_id[cell]).split()))
