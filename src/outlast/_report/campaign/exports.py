"""A campaign as JUnit, with a testcase for each cell, and as CSV, with a row for each attempt."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from outlast._campaign.config.values import Value
from outlast._campaign.state.cell_state import State
from outlast._campaign.state.status import usage_json
from outlast._junit.writer import Case, Verdict, write_junit
from outlast._report.campaign.results import Record, Results
from outlast._report.campaign.tests import titled
from outlast._report.spreadsheet import Field, as_text, write_csv
from outlast._report.text import end_of_log, moment
from outlast._system.text import without_colours

_LINES = 30
_BEFORE = ("attempt", "cell", "job")
_AFTER = (
    *("stage", "repeat", "rung", "outcome", "reason", "started_utc", "seconds", "commit", "companions"),
    *("sweep", "round", "bisect", "current", "partition", "job_id"),
)
_LAST = ("cpu_time", "peak_memory", "host", "cpu_model", "governor", "kernel", "load")


def junit(results: Results, path: Path) -> None:
    suites = (
        (job, (case for each in records for case in _cases(results, each)))
        for job, records in results.jobs.items()
    )
    write_junit(path, results.campaign.file.name, suites)


def _cases(results: Results, record: Record) -> Iterator[Case]:
    """A testcase for the cell, and one for each of its tests unless it is a listed cell with only one."""
    yield _case(results, record)
    tests = record.tests.get(record.deciding.id, []) if record.deciding else []
    if record.cell.lister and len(tests) == 1:
        return
    for title, test in titled(tests):
        tag: Literal["failure", "skipped"] = "failure" if test.outcome == "failed" else "skipped"
        verdicts = [] if test.outcome == "passed" else [Verdict(tag, test.message or test.outcome)]
        yield Case(record.cell.id, title, test.seconds, verdicts)


def _case(results: Results, record: Record) -> Case:
    state, verdicts = record.status.state, []
    if state in (State.FAILED, State.SPENT):
        attempt = record.deciding
        log = end_of_log(results.campaign.folder.log(attempt.id), _LINES) if attempt else None
        details = "\n".join(filter(None, [record.commit and f"at commit {record.commit}", log]))
        verdicts.append(Verdict("failure", f"{state}: {record.note}", details))
    elif state is not State.PASSED:
        verdicts.append(Verdict("skipped", ": ".join(filter(None, [state, record.note]))))
    elif record.status.stored.failures:
        fingerprint = record.status.stored.fingerprint
        failed = [each for each in record.attempts if each.final and each.fingerprint == fingerprint]
        reasons = [each.reason or each.outcome for each in failed[-record.status.stored.failures :]]
        verdicts += [
            Verdict("flakyFailure", f"passed on a later try: {each}") for each in reasons or [record.note]
        ]
    return Case(record.cell.job, record.cell.id, record.seconds or 0, verdicts)


def csv(results: Results, path: Path) -> None:
    cells = {record.cell.id: (record.cell.job, record.cell.texts) for record in results.records}
    for gone in dict.fromkeys(each.cell for each in results.attempts if each.cell not in cells):
        row = results.rows[gone]
        params = json.loads(row.params).items()
        cells[gone] = row.job, {axis: Value(plain).text for axis, plain in params}
    axes = list(dict.fromkeys(axis for _, params in cells.values() for axis in params))
    defined = [job.metrics for job in results.campaign.spec.jobs.values()]
    metrics = list(
        dict.fromkeys(itertools.chain(*defined, *(attempt.values for attempt in results.attempts)))
    )

    def rows() -> Iterator[list[Field]]:
        for attempt in results.attempts:
            job, params = cells[attempt.cell]
            record, values = results.by_id.get(attempt.cell), attempt.values
            commit, _, companions = attempt.revision.partition(" ")
            yield [
                *(attempt.id, attempt.cell, job),
                *map(params.get, axes),
                *(attempt.stage, attempt.repeat, attempt.rung, attempt.outcome),
                without_colours(attempt.reason or ""),
                *(moment(attempt.started), attempt.seconds, commit, companions),
                *(attempt.sweep, attempt.round, bool(attempt.trial)),
                record is not None and results.is_current(record.cell, attempt),
                *(attempt.partition, attempt.job_id),
                *map(values.get, metrics),
                *usage_json(attempt, results.machines).values(),
            ]

    # The user's names come first: an axis keeps its own, then a metric, then outlast's columns.
    taken = set(axes)
    metric_columns = _unique(metrics, "metric.", taken)
    before, after = _unique(_BEFORE, "outlast.", taken), _unique(_AFTER, "outlast.", taken)
    write_csv(path, [*before, *axes, *after, *metric_columns, *_unique(_LAST, "outlast.", taken)], rows())


def _unique(names: Iterable[str], prefix: str, taken: set[str]) -> list[str]:
    columns = []
    for name in names:
        while not name or as_text(name) in taken:
            name = prefix + name
        taken.add(as_text(name))
        columns.append(name)
    return columns
