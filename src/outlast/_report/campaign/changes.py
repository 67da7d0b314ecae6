"""The commits, sweeps or rounds at which metrics moved."""

from collections.abc import Iterator
from typing import NamedTuple

from outlast._analysis.changes import Step, steps
from outlast._analysis.intervals import RISK, estimate
from outlast._campaign import words
from outlast._campaign.config.spec import Metric
from outlast._report.campaign.history import Entry, History
from outlast._report.campaign.results import Record
from outlast._report.marks import MARKS, Mark

_WINDOW = 120  # of a cell's latest results


class Change(NamedTuple):
    record: Record
    name: str
    metric: Metric
    before: Entry
    since: Entry
    step: Step
    stands: bool  # the metric has not moved again

    @property
    def is_worse(self) -> bool:
        return self.metric.is_worse(self.step.old, self.step.new)

    @property
    def mark(self) -> Mark:
        if not self.step.sure:
            return MARKS["unsure"]
        if self.metric.direction is None:
            return MARKS["unsure"]._replace(words="moved")
        return MARKS["worse" if self.is_worse else "better"]

    @property
    def words(self) -> str:
        old, new = (words.measure(value, self.metric.unit) for value in (self.step.old, self.step.new))
        return f"{self.name} {words.change(self.step.found.ratio, self.metric)}: from {old} to {new}"


def changes(history: History) -> list[Change]:
    """Every change in a metric. Those that still stand come first, and of them the worse, the surer and the larger."""
    series = [
        each
        for record in history.results.records
        if record.cell.spec.metrics
        for each in _series(history, record)
    ]
    # As in `compare`: the chance of any false alarm in the whole report is small.
    risk = RISK / max(1, sum(len(points) - 1 for *_, points in series))
    found = []
    for record, name, metric, entries, points in series:
        own = {step.first: step for step in steps(points, metric.matters, risk)}
        own |= {step.first: step for step in _found_by_soak(record, name, entries, own)}
        for first, step in own.items():
            before, since = entries[first - 1 : first + 1]
            found.append(Change(record, name, metric, before, since, step=step, stands=first == max(own)))
    return sorted(
        found,
        key=lambda each: (
            not each.stands,
            not each.is_worse,
            not each.step.sure,
            -abs(each.step.found.ratio - 1),
        ),
    )


def _series(
    history: History, record: Record
) -> Iterator[tuple[Record, str, Metric, list[Entry], list[list[float]]]]:
    by_name: dict[str, dict[int, list[float]]] = {}
    entries = [entry for entry in history.entries[record][-_WINDOW:] if entry.samples and not entry.stale]
    rung = history.rung(record)
    for index, entry in enumerate(entries if len(entries) > 1 else ()):
        for attempt in entry.samples:
            if attempt.rung == rung:
                for name, value in attempt.values.items():
                    by_name.setdefault(name, {}).setdefault(index, []).append(value)
    for name, points in by_name.items():
        if len(points) > 1 and (metric := record.cell.spec.metric(name)):
            yield record, name, metric, [entries[index] for index in points], list(points.values())


def _found_by_soak(record: Record, name: str, entries: list[Entry], known: dict[int, Step]) -> Iterator[Step]:
    """The steps between commits that soak has recorded. It looks at many turns, and so finds smaller ones."""
    for change, _ in record.status.changes:
        places = (index for index, each in enumerate(entries) if each.samples[-1].id >= change.attempt)
        index = next(places, 0) if change.metric == name else 0
        if (
            index
            and entries[index].samples[0].id >= change.attempt
            and not (index in known and known[index].sure)
        ):
            yield Step(index, change.old, change.new, estimate([change.old], [change.new], 1), sure=True)
