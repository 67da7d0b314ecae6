"""A pytest ledger as JUnit, of its last run, and as CSV, with a row for each attempt of every run."""

from collections.abc import Iterator
from pathlib import Path

from outlast._junit.writer import Case, Tag, Verdict, write_junit
from outlast._ledger.history import AttemptRow
from outlast._report.spreadsheet import Field, write_csv
from outlast._report.suite.runs import FAILING, Result, Run, Runs
from outlast._report.text import moment
from outlast._system.text import without_colours

_COLUMNS = (
    *("run", "test", "attempt", "outcome", "result", "reason", "started_utc", "seconds", "peak_bytes"),
    *("slot", "worker", "serial", "cause", "culprit", "vram_bytes", "machine", "ledger", "commit", "branch"),
    *("reused", "ranks"),
)


def junit(runs: Runs, path: Path) -> None:
    write_junit(path, "pytest tests", [(run.ledger or "pytest", _cases(run)) for run in runs.latest])


def _cases(run: Run) -> Iterator[Case]:
    for test, result in run.results.items():
        # As pytest names them, so that a server's history of a test holds for either file.
        base, bracket, parameters = test.partition("[")
        file, *names = base.split("::")
        *classes, name = file.removesuffix(".py").replace("/", "."), *names
        # Several machines may have run one test, and a server shows only one testcase of a name.
        classname = run.labelled(".".join(classes) or name)
        yield Case(classname, name + bracket + parameters, result.last.seconds, _verdicts(run, result))
    troubles = run.troubles if run.failed else []
    troubles += [
        f"Run {each.name}, of some tests again, failed."
        for each in run.reruns[-1:]
        if each.failed and not run.failed
    ]
    if troubles:
        yield Case(run.ledger or "outlast", "the whole run", 0, [Verdict("error", " ".join(troubles))])


def _verdicts(run: Run, result: Result) -> list[Verdict]:
    if result.state == "skipped":
        return [Verdict("skipped", result.reason or "skipped, or failed as expected")]
    if result.state == "cancelled":
        return [Verdict("error", "the run was stopped while this test was in flight")]
    if result.state == "quarantined":
        return [Verdict("skipped", f"quarantined: {result.reason}")]

    def verdict(tag: Tag, attempt: AttemptRow) -> Verdict:
        failure = run.failures.get(attempt.sequence)
        return Verdict(
            tag, attempt.reason or attempt.outcome, without_colours(failure.traceback) if failure else ""
        )

    *earlier, last = result.attempts
    if result.state in FAILING:
        return [verdict("failure", last), *(verdict("rerunFailure", each) for each in earlier)]
    return [verdict("flakyFailure", each) for each in earlier]


def csv(runs: Runs, path: Path) -> None:
    def rows() -> Iterator[list[Field]]:
        for run in runs.all:
            for each in run.attempts:
                result, cause = run.results.get(each.test), run.causes.get(each.test)
                yield [
                    *(
                        run.row.id,
                        each.test,
                        each.number,
                        each.outcome,
                        result.state if result else "not run",
                    ),
                    without_colours(each.reason or ""),
                    *(moment(each.started), round(each.seconds, 6), each.peak),
                    *(each.slot, each.worker, bool(each.serial)),
                    *((cause.cause, cause.culprit) if cause else (None, None)),
                    *(each.vram, each.machine, run.ledger, run.checkout.commit_hash, run.checkout.branch),
                    *(bool(each.reused), each.ranks or None),
                ]

    write_csv(path, _COLUMNS, rows())
