"""The words by which the pages' script filters."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from outlast._report.campaign import grids
from outlast._report.campaign.results import Record

_MOST_CHOICES = 100  # values of an axis, in a filter


class Tags:
    """A cell has one for its state, and one for its value of each axis."""

    def __init__(self, records: Sequence[Record]) -> None:
        axes = grids.axes_of(records).items()
        numbers = itertools.count()
        self.choices = {
            axis: {text: f"v{next(numbers)}" for text in texts}
            for axis, texts in axes
            if 1 < len(texts) <= _MOST_CHOICES
        }

    def of(self, record: Record) -> str:
        params, choices = record.cell.params, self.choices
        own = [choices[axis].get(value.text, "") for axis, value in params.items() if axis in choices]
        return " ".join([record.status.state, *own])

    def of_any(self, cells: Iterable[str], by_id: Mapping[str, Record]) -> str:
        return " ".join(dict.fromkeys(tag for cell in cells for tag in self.of(by_id[cell]).split()))
