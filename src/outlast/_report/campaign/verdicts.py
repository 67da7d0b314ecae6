"""What `outlast compare` says of each job, along the axis that its charts tell apart."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from outlast._analysis.intervals import FEWEST
from outlast._campaign.config.cells import Cell, axes_of
from outlast._campaign.config.values import listed
from outlast._campaign.state import comparisons
from outlast._campaign.state.status import Status
from outlast._system.errors import BadInput

_MOST_CELLS = 2000  # in one report


class Verdicts(NamedTuple):
    axis: str
    base: str
    table: comparisons.Table


def rival_axis(cells: Sequence[Cell]) -> str | None:
    """The axis whose values are compared: the job's first series axis, or else its first axis of names."""
    chart, values = cells[0].spec.chart, axes_of(cells)
    named = [axis for axis in values if any(isinstance(each, str | bool) for each in values[axis].values())]
    choices = listed(chart.series) or [
        axis for axis in named if axis != chart.x and axis not in cells[0].spec.listed_axes
    ]
    return next((axis for axis in choices if len(values.get(axis, ())) > 1), None)


def compare_jobs(status: Status) -> dict[str, Verdicts]:
    found, room = {}, _MOST_CELLS
    for job, group in groupby(status.campaign.cells, key=lambda cell: cell.job):
        cells, spec = list(group), status.campaign.spec.jobs[job]
        measured = spec.metrics and any(status.cells[cell.index].stored.runs >= FEWEST for cell in cells)
        if measured and len(cells) <= room and (axis := rival_axis(cells)):
            room -= len(cells)
            base = next(cell.params[axis].text for cell in cells if axis in cell.params)
            try:
                pairs = comparisons.along_axis(status, cells, axis, base)
            except BadInput:  # no two cells differ in that axis alone
                continue
            found[job] = Verdicts(axis, base, comparisons.compare(status, pairs, (), None))
    return found
