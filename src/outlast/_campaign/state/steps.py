"""A cell's metrics turn by turn, and the steps that have been found in them."""

import time
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple

from outlast._analysis.changes import WINDOW
from outlast._analysis.intervals import estimate, median
from outlast._campaign import words
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.state.history import followed, usual_rung
from outlast._campaign.state.readings import Readings
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Change, commit_of


class Turn(NamedTuple):
    """A cell's runs in one turn of `soak`, or in one sweep."""

    first: Attempt
    medians: dict[str, float]  # of the runs on that rung
    rung: int  # the one that most of its runs passed on, or the later of two


def latest_turns(cell: Cell, ledger: Reader, fingerprints: Fingerprints, readings: Readings) -> list[Turn]:
    """The cell's latest turns, oldest first: those of today's commands, on the latest one's kind of machine."""
    kinds = {number: machine.kind for number, machine in ledger.machines().items()}
    turns: list[Turn] = []
    by_turn = groupby(followed(ledger, cell), key=lambda attempt: (attempt.sweep, attempt.round))
    for _, attempts in islice(by_turn, WINDOW):
        runs = [each for each in attempts if each.is_sample and fingerprints.is_current(cell, each)]
        machine = runs[-1].machine if runs else None
        if machine and turns and kinds.get(machine) != kinds.get(turns[0].first.machine or 0):
            continue
        if not runs:
            continue
        rung = usual_rung(runs)
        samples: dict[str, list[float]] = {}
        for run in runs:
            if run.rung == rung:
                for name, value in (readings.of(cell, run) or (None, {}))[1].items():
                    samples.setdefault(name, []).append(value)
        turns.append(Turn(runs[-1], {name: median(each) for name, each in samples.items()}, rung))
    return turns[::-1]


def standing(cell: Cell, changes: Iterable[Change], fingerprints: Fingerprints) -> Iterator[Change]:
    """Each metric's latest change, if it was measured with today's commands."""
    for change in {change.metric: change for change in changes}.values():
        if cell.spec.metric(change.metric) and change.fingerprint == fingerprints.of(cell, change.since):
            yield change


def ratio_of(change: Change) -> float:
    return estimate([change.old], [change.new], 1).ratio


def is_for_the_worse(cell: Cell, change: Change) -> bool:
    metric = cell.spec.metric(change.metric)
    return bool(metric and metric.is_worse(change.old, change.new))


def time_of(change: Change) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(change.started))


def describe(cell: Cell, change: Change, culprit: str | None = None) -> str:
    """A step in words. `culprit` is the commit that bisection has traced it to."""
    metric, commit = cell.spec.metric(change.metric), commit_of(change.since)
    assert metric
    if culprit:
        since = f"{culprit[:10]}, by bisection"
    elif commit and commit != commit_of(change.before):
        since = f"{commit[:10]} (not yet at {change.before[:10]})"
    else:
        since = time_of(change)
        if commit:
            since += ", with no new commit" if change.before == change.since else ", when a companion moved"
    if change.metric == cell.spec.rung_metric:
        return f"passes on rung {change.new:g} instead of {change.old:g} since {since}"
    return f"{change.metric} {words.change(ratio_of(change), metric)} since {since}"
