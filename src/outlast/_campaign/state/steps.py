"""A cell's metrics turn by turn, and the steps that have been found in them."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple, Self

from outlast._analysis.changes import WINDOW
from outlast._analysis.intervals import estimate, median
from outlast._campaign import words
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.config.job import Job
from outlast._campaign.state.history import by_metric, followed, on_usual_rung
from outlast._campaign.state.loading import Loader
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Change
from outlast._system.grouping import grouped_by


class Turn(NamedTuple):
    """A cell's runs in one turn of `soak`, or in one sweep."""

    first: Attempt
    medians: dict[str, float]  # of the runs on that rung
    rung: int  # the one that most of its runs passed on, or the later of two


def latest_turns(cell: Cell, loader: Loader, fingerprints: Fingerprints) -> list[Turn]:
    """The cell's latest turns, oldest first: those of today's commands, on the latest one's kind of machine."""
    kinds = {number: machine.kind for number, machine in loader.ledger.machines().items()}
    turns: list[Turn] = []
    by_turn = groupby(followed(loader.ledger, cell), key=lambda attempt: (attempt.sweep, attempt.round))
    for _, attempts in islice(by_turn, WINDOW):
        if not (
            runs := [each for each in attempts if each.is_sample and fingerprints.is_current(cell, each)]
        ):
            continue
        machine = runs[-1].machine
        if machine and turns and kinds.get(machine) != kinds.get(turns[0].first.machine or 0):
            continue
        alike = on_usual_rung(runs)
        samples = by_metric(reading[1] for run in alike if (reading := loader.readings.of(cell, run)))
        turns.append(Turn(runs[-1], {name: median(each) for name, each in samples.items()}, alike[0].rung))
    return turns[::-1]


def standing(
    cells: Iterable[Cell], ledger: Reader, fingerprints: Fingerprints
) -> Iterator[tuple[Cell, Change]]:
    """The latest change in each metric of these cells, if it was measured with today's commands."""
    changes = grouped_by(ledger.changes(), lambda change: change.cell)
    for cell in (cell for cell in cells if cell.id in changes):
        for change in {change.metric: change for change in changes[cell.id]}.values():
            if cell.spec.metric(change.metric) and change.fingerprint == fingerprints.of(cell, change.since):
                yield cell, change


class Move(NamedTuple):
    """A step in a metric."""

    metric: str
    old: float  # the medians on either side
    new: float
    sure: bool = True

    @property
    def ratio(self) -> float:
        return estimate([self.old], [self.new], 1).ratio

    @classmethod
    def of(cls, change: Change) -> Self:
        return cls(change.metric, change.old, change.new)

    @property
    def rises(self) -> bool:
        return self.new > self.old

    def is_worse(self, job: Job) -> bool:
        metric = job.metric(self.metric)
        return bool(metric and metric.is_worse(self.old, self.new))

    def describe(self, job: Job, ratio: float) -> str:
        """Such as `ops 30% slower`. The `ratio` is its own, or the median of its like."""
        if self.metric == job.rung_metric:
            return f"passes on rung {self.new:g} instead of {self.old:g}"
        metric = job.metric(self.metric)
        assert metric
        return f"{self.metric} {words.change(ratio, metric)}"
