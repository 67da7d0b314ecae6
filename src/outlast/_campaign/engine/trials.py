"""A bisection's runs of one cell, one at a time and at any commit."""

import itertools
import math
import time
from collections import deque
from dataclasses import dataclass

from outlast._analysis.bisection import Inconclusive, LimitReached
from outlast._analysis.commit_tests import Run, RunFailed, Values
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.source import GitError
from outlast._campaign.engine.work import Work
from outlast._campaign.state import cell_state
from outlast._campaign.state.history import is_broken_build, is_conclusive
from outlast._ledger.campaign.rows import Attempt, Bisection, Stage, commits_of, make_revision
from outlast._system.quantities import counted, format_duration

_TRIES_WHEN_LOST = 3


@dataclass
class _Progress:
    """How far the runs at one commit have come."""

    stored: deque[Attempt]  # results from before an interruption, which have yet to be handed out
    passes: int = 0  # in the set of repeats in progress
    warmed: int = 0
    starts_over: bool = False  # its next run begins a new set


class Trials:
    """Gives a search one run after another. Those that an interrupted bisection has made come first, in order."""

    def __init__(self, engine: Engine, row: Bisection, cell: Cell, rank: int, in_use: set[str]) -> None:
        """`in_use` holds the revisions whose folders are wanted. Each run adds its own."""
        self._engine, self._ledger, self._plan = engine, engine.ledger, engine.plan
        self._fingerprints, self._readings = engine.fingerprints, engine.loader.readings
        self._row, self._cell, self._rank, self._in_use = row, cell, rank, in_use
        self._progress: dict[str, _Progress] = {}  # by commit
        self.stage = cell.main_stage  # whose failure makes a commit bad
        self._started, self._runs = time.monotonic(), 0
        self._most_runs = self._most_seconds = math.inf
        # After so many passes, or a failure, the repeats begin again in a folder as new, as in the cell's next try.
        self.set_size: int | None = None

    def limit(self, runs: int | None, seconds: float | None) -> None:
        self._most_runs, self._most_seconds = runs or math.inf, math.inf if seconds is None else seconds

    def revision(self, commit: str) -> str:
        return make_revision(commits_of(self._row.bad) | {"": commit})

    async def run(self, commit: str) -> Values:
        return self._readings.values(self._cell, await self._next_pass(commit))

    def measuring(self, metric: str) -> Run:
        """Like `run`, for a search that compares values. Those of different rungs are not of the same work."""
        rungs: dict[int, str] = {}  # the first commit that passed on each
        sole: dict[str, str] = {}  # the one benchmark of a tool's file, for which the metric's name will do

        async def run(commit: str) -> Values:
            attempt = await self._next_pass(commit)
            rungs.setdefault(attempt.rung, commit)
            if attempt.rung != (usual := next(iter(rungs))):
                hint = f"--metric '{self._cell.spec.rung_metric}' finds where that began"
                why = f"it passed on rung {attempt.rung}, and {rungs[usual][:10]} on rung {usual}; {hint}"
                raise RunFailed(commit, why, conclusive=False)
            values = self._readings.values(self._cell, attempt)
            benchmarks = [name for name in values if name.startswith(f"{metric}:")]
            is_sole = metric not in values and len(benchmarks) == 1
            if is_sole and sole.setdefault(metric, benchmarks[0]) == benchmarks[0]:
                return {metric: values[benchmarks[0]]}
            return values

        return run

    def align(self, first: str, second: str) -> None:
        """Have the next runs of two commits be the same repeat. A value may depend on that, or on what piles up."""
        both = [self._progress.get(commit) for commit in (first, second)]
        if len({progress.passes if progress else 0 for progress in both}) > 1:
            for progress in both:
                if progress and progress.passes:
                    progress.starts_over = True

    async def failing_on_later_rungs(self, good: str) -> Run:
        """Like `run`, but a run fails if it falls to a later rung than the good end passes on."""
        try:
            usual = (await self._next_pass(good)).rung
        except RunFailed as failure:
            raise Inconclusive(f"the ends do not check out: the good one has failed: {failure}") from None

        async def run(commit: str) -> Values:
            try:
                attempt = await self._next_pass(commit)
            except RunFailed as failure:
                raise RunFailed(commit, str(failure), conclusive=False) from None
            if attempt.rung > usual:
                self._progress[commit].passes = 0
                raise RunFailed(commit, f"it fell to rung {attempt.rung}", conclusive=True)
            return {}

        return run

    def has_failed_to_build(self, commit: str) -> bool:
        return any(map(is_broken_build, self._results(commit)))

    def only_build(self) -> None:
        """From now on `run` builds the cell afresh and no more, and the build's failure is what is looked for."""
        self.stage = Stage.BUILD
        self._progress = {commit: _Progress(deque(self._results(commit))) for commit in self._progress}

    def forget(self) -> None:
        """Reset the cell's states at the commits that were tried. Its attempts stay."""
        for commit in self._progress:
            cell_state.start_over(state := self._work(commit).state)
            self._ledger.save(state)

    def _work(self, commit: str) -> Work:
        scope = Scope(self._fingerprints, self.revision(commit), trial=True)
        return self._plan.work(self._cell, scope, self._rank)

    async def _next_pass(self, commit: str) -> Attempt:
        """The commit's next result. Raises `RunFailed` unless that is a pass."""
        if commit not in self._progress:
            await self._plan.wait_for(self._cell, self._work(commit).scope)
            self._progress[commit] = _Progress(deque(self._results(commit)))
        progress = self._progress[commit]
        attempt = progress.stored.popleft() if progress.stored else await self._make(commit, progress)
        progress.passes, progress.starts_over = attempt.repeat if attempt.outcome == "passed" else 0, False
        if attempt.outcome == "skipped":
            raise RunFailed(commit, "it was skipped", conclusive=False)
        if attempt.outcome != "passed":
            raise RunFailed(commit, attempt.reason or attempt.outcome, is_conclusive(attempt, self.stage))
        return attempt

    def _results(self, commit: str) -> list[Attempt]:
        """The attempts of this bisection that passed, skipped or failed the cell at a commit, oldest first."""
        attempts = self._ledger.latest_attempts(self._cell.id, self._work(commit).state.fingerprint)
        return [
            each
            for each in itertools.takewhile(lambda each: each.started >= self._row.started, attempts)
            if (each.outcome == "passed" and each.stage == self.stage and each.repeat)
            or each.outcome == "skipped"
            or each.has_failed
        ][::-1]

    async def _make(self, commit: str, progress: _Progress) -> Attempt:
        work, job = self._work(commit), self._cell.spec
        state, revision = work.state, work.scope.revision
        # A need has failed there before.
        if state.reason and state.attempt is None and state.outcome != "lost":
            raise RunFailed(commit, state.reason, conclusive=False)
        if self._runs >= self._most_runs:
            raise LimitReached(f"stopped after {counted(self._runs, 'run')}")
        if (seconds := time.monotonic() - self._started) >= self._most_seconds:
            raise LimitReached(f"stopped after {format_duration(seconds)}")
        self._runs += 1
        is_new_set = self.set_size is not None and progress.passes % self.set_size == 0
        is_new_set |= progress.starts_over
        passes = 0 if is_new_set or not job.run else progress.passes
        work.warmed = progress.warmed if revision in self._in_use and not is_new_set else 0
        work.repeats, work.rewinds = passes + 1, is_new_set and bool(job.build)
        work.only_builds = self.stage != self._cell.main_stage
        self._in_use.add(revision)
        try:
            await self._engine.sources.check_out(revision)
        except GitError as error:
            raise RunFailed(commit, str(error), conclusive=False) from None
        for _ in range(_TRIES_WHEN_LOST):
            cell_state.begin_trial(state, passes, keep_folder=bool(job.build) or not is_new_set)
            await self._plan.make(self._plan.with_missing_needs([work]))
            if need := work.blocker:
                reason = f"needs {need.cell.id}: {need.state.reason}"
                cell_state.fail_unstarted(state, reason, need.state.outcome)
                self._ledger.save(state)
            if state.outcome != "lost":
                break
        progress.warmed = work.warmed
        if self._fingerprints.inputs.changed:
            raise Inconclusive("inputs changed during the bisection")
        if work.only_builds and not work.blocker:
            # Its passing is no pass of the cell, so the state does not have it.
            build = next(self._ledger.latest_attempts(self._cell.id, state.fingerprint))
            if build.outcome == "passed":
                await self._engine.cleaner.clean_up(work)
                return build
        if work.blocker or not (work.passed or state.reason or cell_state.is_skipped(state)):
            raise RunFailed(commit, state.reason or "it was cancelled", conclusive=False)
        attempts = self._ledger.latest_attempts(self._cell.id, state.fingerprint)
        return next(each for each in attempts if each.id == state.attempt)
