"""The commits, sweeps or rounds at which metrics moved."""

from collections import defaultdict
from collections.abc import Iterator

from outlast._analysis.changes import steps
from outlast._analysis.intervals import RISK, median
from outlast._campaign.config.metrics import Metric
from outlast._campaign.state.blame import is_about
from outlast._campaign.state.history import on_usual_rung
from outlast._campaign.state.steps import Move
from outlast._campaign.state.symptoms import Symptom, symptom_of
from outlast._ledger.campaign.rows import Bisection, commit_of
from outlast._report.campaign.history import Entry, History
from outlast._report.campaign.results import Record
from outlast._system.grouping import grouped_by

_WINDOW = 120  # of a cell's latest results


def changes(history: History) -> list[Symptom]:
    """Every change in a metric: from one column of a history to the next, and those of soak and of bisections."""
    series = [
        each
        for record in history.results.records
        if record.cell.spec.metrics
        for each in _series(history, record)
    ]
    # As in `compare`: the chance of any false alarm in the whole report is small.
    risk = RISK / max(1, sum(len(points) - 1 for *_, points in series))
    found: dict[tuple[Record, str], list[Symptom]] = defaultdict(list)
    for record, name, metric, entries, points in series:
        for step in steps(points, metric.matters, risk):
            before, since = entries[step.first - 1].attempt, entries[step.first].samples[0]
            move, when = Move(name, step.old, step.new, step.sure), entries[step.first].period.label
            found[record, name].append(
                Symptom(
                    record.cell, before.revision, since.revision, since.id, since.started, move, when=when
                )
            )
    # Soak looks at every turn, and so finds smaller steps. Its figures are those of `status` and of notices.
    for record in history.results.records:
        for change, _ in record.status.changes:
            symptom, period = symptom_of(record.cell, change), history.period_of(change.attempt)
            if period:
                symptom.when = period.label
            own = found[record, change.metric]
            if not change.since or change.before != change.since:
                own[:] = [each for each in own if history.period_of(each.attempt) is not period]
            elif (
                own and history.period_of(own[-1].attempt) is period and own[-1].is_worse == symptom.is_worse
            ):
                own.pop()  # the later turns at that commit made it look as if the commit had done it
            own.append(symptom)
    for own in found.values():
        latest = max(own, key=lambda each: (history.place_of(each.attempt), each.attempt))
        for symptom in own:
            symptom.stands = _is_held(symptom, latest.move.new if latest.move else 0)
    for record in history.results.records:
        for row in record.bisections:
            if row.outcome == "found" and row.metric and record.cell.spec.metric(row.metric):
                _add_bisected(history, record, row, found[record, row.metric])
    return [each for own in found.values() for each in own]


def _is_held(symptom: Symptom, level: float) -> bool:
    """Whether a later level of the metric has kept at least half of this step."""
    assert symptom.move
    return abs(level - symptom.move.new) <= abs(level - symptom.move.old)


def _add_bisected(history: History, record: Record, row: Bisection, known: list[Symptom]) -> None:
    """A bisection confirms a step that the history left unsure, and adds one that was lost in its noise."""
    results, name = history.results, row.metric or ""
    for symptom in known:
        good, bad = symptom.ends
        if not symptom.move or not is_about(row, symptom):
            continue
        has_its_ends = (row.good, row.bad) == (good, symptom.since)
        if has_its_ends or any(each.hash == row.candidates for each in results.commits.added(good, bad)):
            symptom.move = symptom.move._replace(sure=True)
            return
    runs = on_usual_rung(
        [each for each in results.trials(record.cell) if each.is_sample and name in each.values]
    )
    by_commit = grouped_by(runs, lambda run: commit_of(run.revision))
    old, new = by_commit[row.good], by_commit[commit_of(row.bad)]
    if old and new:
        before, after = (median([each.values[name] for each in own]) for own in (old, new))
        move = Move(name, before, after)
        symptom = Symptom(record.cell, old[0].revision, row.bad, new[0].id, new[0].started, move)
        # It may be one of long ago, or on another branch.
        today = record.status.metrics.get(name)
        is_in = not record.commit or results.commits.leads_to(row.candidates, record.commit)
        symptom.stands = is_in and (today is None or _is_held(symptom, today.median))
        known.append(symptom)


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
