"""A pytest ledger as JUnit, of its last run, and as CSV, with a row for each attempt of every run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from outlast._report.junit import Case, Verdict, write_junit
from outlast._report.spreadsheet import Field, write_csv
from outlast._report.suite.runs import FAILING, Result, Run
from outlast._report.text import moment, without_colours

_COLUMNS = (
    *("run", "test", "attempt", "outcome", "result", "reason", "started_utc", "seconds", "peak_bytes"),
    *("slot", "worker", "serial", "cause", "culprit", "vram_bytes", "machine"),
)


def junit(runs: Sequence[Run], path: Path) -> None:
    write_junit(path, "pytest tests", [("pytest", _cases(runs[-1]))])


def _cases(run: Run) -> Iterator[Case]:
    for test, result in run.results.items():
        # As pytest names them, so that a server's history of a test holds for either file.
        base, bracket, parameters = test.partition("[")
        file, *names = base.split("::")
        *classes, name = file.removesuffix(".py").replace("/", "."), *names
        classname = ".".join(classes) or name
        yield Case(classname, name + bracket + parameters, result.last.seconds, _verdicts(result))
    if run.troubles:
        yield Case("outlast", "the whole run", 0, [Verdict("error", " ".join(run.troubles))])


def _verdicts(result: Result) -> list[Verdict]:
    if result.state == "skipped":
        return [Verdict("skipped", "skipped, or failed as expected")]
    if result.state == "cancelled":
        return [Verdict("error", "the run was stopped while this test was in flight")]
    *earlier, last = (attempt.reason or attempt.outcome for attempt in result.attempts)
    if result.state in FAILING:
        return [Verdict("failure", last), *(Verdict("rerunFailure", reason) for reason in earlier)]
    return [Verdict("flakyFailure", reason) for reason in earlier]


def csv(runs: Sequence[Run], path: Path) -> None:
    def rows() -> Iterator[list[Field]]:
        for run in runs:
            for each in run.attempts:
                yield [
                    *(each.run, each.test, each.number, each.outcome, run.results[each.test].state),
                    without_colours(each.reason or ""),
                    *(moment(each.started), round(each.seconds, 6), each.peak),
                    *(each.slot, each.worker, bool(each.serial)),
                    *run.causes.get(each.test, (None, None)),
                    *(each.vram, each.machine),
                ]

    write_csv(path, _COLUMNS, rows())
