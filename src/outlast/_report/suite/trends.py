"""What several runs say of a test: whether it is flaky, newly failing, slower or larger."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise, takewhile
from typing import NamedTuple

from outlast._analysis.changes import level_starts
from outlast._ledger.history import STEADY, AttemptRow, Cause
from outlast._report.suite.runs import FAILED_AT_FIRST, FAILING, Result, Run, Runs
from outlast._system.grouping import grouped_by
from outlast._system.quantities import counted

LEAST_BYTES = 10_000_000  # less is mostly the interpreter's own doing
_LEAST_SECONDS = 0.1
_FACTOR, _FACTOR_OF_ONE_RUN = 1.5, 3.0

_NOT_PASSING = (*FAILING, "quarantined")

Measure = Callable[[AttemptRow], float | None]


class Past:
    """One test's results, oldest first, in the runs that neither skipped nor interrupted it."""

    def __init__(self, test: str, results: list[tuple[Run, Result]]) -> None:
        self.test, self.with_reused = test, results
        # A reused result is no further evidence of how steady or how fast the test is.
        self.results = [(run, result) for run, result in results if not result.last.reused]
        self.failures = [(run, result) for run, result in results if result.state in FAILED_AT_FIRST]

    @property
    def rate(self) -> float:
        return len(self.failures) / len(self.results)

    @cached_property
    def is_flaky(self) -> bool:
        """Whether it has passed on a retry, or recovered more than once. A single recovery may be a fix."""
        recoveries = sum(
            before.state in FAILED_AT_FIRST and after.state == "passed"
            for own in self._by_ledger_and_branch()
            for (_, before), (_, after) in pairwise(own)
        )
        return recoveries > 1 or any(result.state == "flaky" for _, result in self.failures)

    @property
    def reason(self) -> str:
        return self.failures[-1][1].reason if self.failures else ""

    @property
    def causes(self) -> list[Cause]:
        """The distinct causes that diagnoses have found, the newest first."""
        found = (run.causes[self.test] for run, _ in reversed(self.failures) if self.test in run.causes)
        return list({cause[:2]: cause for cause in found}.values())

    @property
    def streak(self) -> int | None:
        """The runs in a row that a quarantined test has passed, on the machine where that is fewest."""
        streaks = (own[-1][1].last.streak for own in self.by_ledger())
        return min((each for each in streaks if each is not None), default=None)

    @property
    def is_steady(self) -> bool:
        return (self.streak or 0) >= STEADY

    def by_ledger(self) -> list[list[tuple[Run, Result]]]:
        return list(grouped_by(self.results, lambda each: each[0].ledger).values())

    def _by_ledger_and_branch(self) -> list[list[tuple[Run, Result]]]:
        """Without reruns: to pass alone, or on another branch, is not to have recovered."""
        whole = [(run, result) for run, result in self.results if not run.is_rerun]
        return list(grouped_by(whole, lambda each: (each[0].ledger, each[0].branch)).values())


class Standing(NamedTuple):
    """A failure in a latest run."""

    past: Past
    run: Run
    result: Result
    since: Run  # the first of the runs in a row, on its branch, that failed so
    before: tuple[Run, Result] | None  # the one before that
    is_flaky: bool  # and has failed so before
    base: str | None  # the branch that it is compared with
    on_base: tuple[Run, Result] | None  # its last result there

    @property
    def base_has_it(self) -> bool:
        return bool(self.on_base and _fails_alike((self.run, self.result), self.on_base))

    @property
    def is_new(self) -> bool:
        return not self.is_flaky and (not self.base_has_it if self.base else self.since is self.run)

    @property
    def age(self) -> str:
        if self.on_base and self.base_has_it:
            return f"known: {self.base} has it too, {_at(self.on_base[0])}"
        if self.is_flaky and (self.base or self.since is self.run):
            return "known: flaky"
        if self.base:
            words = (
                f"new: {_other_result(*self.on_base, f' on {self.base}')}"
                if self.on_base
                else f"new: not run on {self.base}"
            )
            return words if self.since is self.run else f"{words}; failing here since {self.since.label}"
        if self.before is None:
            return "new" if self.since is self.run else f"known: failing since {self.since.label}"
        if self.before[0].label == self.since.label:
            earlier = f"{_other_result(*self.before)}, the same commit, in run {self.before[0].name}"
            return (
                f"new: {earlier}"
                if self.since is self.run
                else f"known: failing since run {self.since.name}; {earlier}"
            )
        if self.since is self.run:
            return f"new: {_other_result(*self.before)}"
        earlier = f"; {_other_result(*self.before)}" if self.before[0].checkout.commit_hash else ""
        return f"known: failing since {self.since.label}{earlier}"


def _at(run: Run) -> str:
    return f"at {run.label}" if run.checkout.commit_hash and not run.checkout.edited else f"in {run.label}"


def _other_result(run: Run, result: Result, where: str = "") -> str:
    what = "had another error" if result.state in _NOT_PASSING else "passed"
    return f"{what}{where} {_at(run)}"


def _fails_alike(one: tuple[Run, Result], other: tuple[Run, Result]) -> bool:
    return other[1].state in _NOT_PASSING and one[0].error(one[1]).repeats(other[0].error(other[1]))


class Growth(NamedTuple):
    test: str
    old: float  # the medians on either side
    new: float
    since: Run
    runs: int  # since then


class Trends:
    def __init__(self, runs: Runs) -> None:
        by_test: dict[str, list[tuple[Run, Result]]] = defaultdict(list)
        for run in runs.all:
            for test, result in run.results.items():
                if result.state not in ("skipped", "cancelled"):
                    by_test[test].append((run, result))
        self.pasts = {test: Past(test, results) for test, results in by_test.items()}
        troubled = [past for past in self.pasts.values() if past.failures]
        troubled.sort(key=lambda past: (-past.rate, -len(past.failures), past.test))
        self.troubled = troubled
        self.flaky = [past for past in troubled if past.is_flaky]
        self.quarantined = [past for past in self.pasts.values() if past.streak is not None]
        self._runs = runs
        self.failing = [
            _standing(self.pasts[test], run, result, runs.base_of(run))
            for run in runs.latest
            for test, result in run.results.items()
            if result.state in FAILING
        ]
        self.failing += [
            _standing(self.pasts[test], run, result, runs.base_of(run))
            for test, run, result in runs.failed_only_again
        ]
        self.slower = self._grown(lambda attempt: attempt.seconds, _LEAST_SECONDS)
        self.larger = self._grown(lambda attempt: attempt.peak, LEAST_BYTES)

    @property
    def against_base(self) -> list[str]:
        """For a branch with failures, how many of them are its own."""
        said = []
        for base in dict.fromkeys(each.base for each in self.failing if each.base):
            own = [each for each in self.failing if each.base == base]
            new, shared = sum(each.is_new for each in own), sum(each.base_has_it for each in own)
            flaky = f", and {len(own) - new - shared:,} flaky" if new + shared < len(own) else ""
            said.append(f"{counted(new, 'new failure')}, {shared:,} that {base} has too{flaky}.")
        return said

    def _grown(self, measure: Measure, least: float) -> list[Growth]:
        lines = [_leading_to(run, self._runs) for run in self._runs.latest]
        found = (each for past in self.pasts.values() for each in _growth(past, lines, measure, least))
        return sorted(found, key=lambda each: each.old - each.new)


def _standing(past: Past, run: Run, result: Result, base: str | None) -> Standing:
    newest_first = [each for each in reversed(past.with_reused) if not each[0].is_rerun]
    earlier = [
        each for each in newest_first if each[0].row.started < run.row.started and each[0].shares_branch(run)
    ]
    streak = list(takewhile(lambda each: _fails_alike((run, result), each), earlier))
    error = run.error(result)
    return Standing(
        past,
        run,
        result,
        since=streak[-1][0] if streak else run,
        before=earlier[len(streak)] if len(earlier) > len(streak) else None,
        is_flaky=past.is_flaky
        and any(error.repeats(other.error(own)) for other, own in past.failures if other is not run),
        base=base,
        on_base=next((each for each in newest_first if base and each[0].branch == (base, None)), None),
    )


def _leading_to(latest: Run, runs: Runs) -> set[Run]:
    """The runs of its ledger that came before a run: those of its branch and, before them, those of its base."""
    full = [run for run in runs.all if run.ledger == latest.ledger and not run.is_rerun]
    own = {run for run in full if run.shares_branch(latest)}
    first = min(run.row.started for run in own if run.branch == latest.branch)
    base = runs.base_of(latest)
    return own | {run for run in full if base and run.branch == (base, None) and run.row.started < first}


def _growth(past: Past, lines: list[set[Run]], measure: Measure, least: float) -> Iterator[Growth]:
    """A step up that has lasted, among the test's passes. Each ledger is taken alone, since machines differ."""
    for line in lines:
        own = [(run, result) for run, result in past.results if run in line]
        if not own or (measure(own[-1][1].last) or 0) < least:
            continue
        measured = ((run, measure(result.last)) for run, result in own if result.last.outcome == "passed")
        passes = {run: value for run, value in measured if value is not None}
        runs, values = list(passes), list(passes.values())
        for split in level_starts([[value] for value in values], _FACTOR - 1):
            before, after = values[:split], values[split:]
            factor = _FACTOR if min(len(before), len(after)) > 1 else _FACTOR_OF_ONE_RUN
            old = statistics.median(before)
            if min(after) >= max(factor * old, old + least, *before[-3:]):
                yield Growth(past.test, old, statistics.median(after), runs[split], len(after))
                break
