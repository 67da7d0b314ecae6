"""`outlast bisect`: the first commit at which a cell fails, or the one that moved a metric."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from outlast._analysis.bisection import Answer, Inconclusive, LimitReached, Quality
from outlast._analysis.bisection import bisect as search
from outlast._analysis.commit_tests import BoundsTest, MetricTest, NotOfBounds, Run
from outlast._analysis.failure_search import KEPT_BUILDS, FailureSearch
from outlast._analysis.intervals import Estimate
from outlast._campaign import words
from outlast._campaign.commands import requests
from outlast._campaign.commands.requests import Options
from outlast._campaign.commands.runner import execute
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.config.metrics import BUILT_IN, Metric
from outlast._campaign.config.parse import nearest
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.source import CommitGraph, GitError
from outlast._campaign.engine.trials import Trials
from outlast._campaign.events import BisectionEnded, CommitJudged
from outlast._campaign.state import bounds, incidents
from outlast._campaign.state.history import fails_only_in_its_build, last_regression, passes_before
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign.rows import Bisection, Stage, commit_of, commits_of, make_revision
from outlast._system.errors import BadInput, Busy, Exit


def open_bisection(ledger: Ledger, cell: Cell, good: str, bad: str, metric: str | None = None) -> Bisection:
    """The unfinished bisection between these ends, or else a new one."""
    started = time.time()
    for row in ledger.bisections():
        if (row.cell, row.good, row.bad, row.metric) == (cell.id, good, bad, metric):
            if row.outcome == "running":
                return row
            # The runs since `started` count, so one that follows a limit carries on from there.
            started = row.started if row.outcome == "stopped" else time.time()
    ledger.save(row := Bisection(ledger.next_id("bisections"), cell.id, good, bad, started, metric=metric))
    return row


@dataclass
class Bisector:
    """Carries out bisections. Runs stay in the ledger until one ends, so one that is interrupted just starts again."""

    _engine: Engine
    _tidy: Callable[[], Awaitable[None]]
    revisions: set[str]  # those whose folders it still wants

    async def bisect(self, row: Bisection, cell: Cell, options: Options, rank: int) -> None:
        """Search, and fill in the row's outcome, candidates and message."""
        engine, clone, bad = self._engine, self._engine.sources.clones[""], commit_of(row.bad) or ""
        trials = Trials(engine, row, cell, rank, self.revisions)
        trials.limit(options.max_runs, options.duration)
        what = f"{row.metric} of {cell.id}" if row.metric else cell.id
        engine.note(f"Bisecting {what} between {row.good[:10]} (good) and {bad[:10]} (bad)")
        try:
            if not engine.campaign.follows(row.bad):
                raise Inconclusive("the companions are no longer those of the failing run")
            answer = await self._search_runs_or_builds(row, cell, trials, options)
            if not answer.limit:
                await clone.refuse_cut(answer.candidates)
            row.outcome, row.message = _conclusion(answer, row.metric)
            row.candidates = " ".join(answer.candidates)
            if answer.step:
                row.old, row.new = answer.step
            if row.outcome == "found":
                engine.note(await clone.describe(row.candidates))
        except (Inconclusive, LimitReached, GitError) as error:
            row.outcome, row.message = "failed", str(error)
        self.revisions.clear()
        await self._tidy()
        trials.forget()
        engine.ledger.save(row)
        engine.emit(BisectionEnded(cell, row, self._incident(row) if engine.campaign.spec.notify else None))

    def _incident(self, row: Bisection) -> str | None:
        """In words, all that is known to come of the commit that a bisection has found."""
        cells = self._engine.campaign.cells
        found = incidents.standing(cells, cells, self._engine.loader, self._engine.fingerprints)
        return next((str(it) for it in found if it.culprit and it.culprit.hash == row.candidates), None)

    async def _search_runs_or_builds(
        self, row: Bisection, cell: Cell, trials: Trials, options: Options
    ) -> Answer:
        """Search by the cell's runs, unless it is the cell's own build that fails at the bad end."""
        if row.metric or not (cell.spec.build and cell.spec.run):
            return await self._search(row, cell, trials, options)
        if not fails_only_in_its_build(cell, self._engine.ledger, row.bad):
            try:
                return await self._search(row, cell, trials, options)
            except Inconclusive:
                if not trials.has_failed_to_build(commit_of(row.bad) or ""):
                    raise
        self._engine.note("It is the build that has failed, so nothing is run")
        trials.only_build()
        return await self._search(row, cell, trials, options)

    async def _search(self, row: Bisection, cell: Cell, trials: Trials, options: Options) -> Answer:
        job, bad, recent = cell.spec, commit_of(row.bad) or "", list[str]()
        graph = CommitGraph(self._engine.sources.clones[""], options.first_parent)
        repeats = (options.repeats or job.repeats) if trials.stage is Stage.RUN else 1

        async def tell(commit: str, quality: Quality, why: str | None) -> None:
            # The commits that ran last are the likeliest to run again, so their builds stay.
            recent[:] = [commit, *(each for each in recent if each != commit)][:KEPT_BUILDS]
            self.revisions &= set(map(trials.revision, [*recent, row.good] if row.metric else recent))
            await self._tidy()
            self._engine.emit(CommitJudged(cell, commit, quality, why))

        run: Run = trials.run
        if row.metric is None and job.bounded and trials.stage is Stage.RUN:
            with contextlib.suppress(NotOfBounds):
                by_bounds = BoundsTest(run, tell, repeats, partial(bounds.breaches, job))
                return await search(graph, by_bounds, row.good, bad)
        elif row.metric and row.metric == job.rung_metric:
            run = await trials.failing_on_later_rungs(row.good)
        elif row.metric:
            if (metric := job.metric(row.metric)) is None:
                raise Inconclusive(f"{cell.id} no longer has the metric {row.metric}")
            run, describe = trials.measuring(row.metric), partial(_describe, metric)
            test = MetricTest(run, tell, row.metric, metric.matters, describe)
            test.fewest, test.before_pair = options.repeats or 1, trials.align
            return await search(graph, test, row.good, bad)
        trials.set_size = repeats
        older = [] if options.good else passes_before(cell, self._engine.ledger, row.good)
        by_failures = FailureSearch(graph, run, tell, repeats)
        return await by_failures.bisect([row.good, *older], bad, is_doubtful=not options.good)


def _conclusion(answer: Answer, metric: str | None) -> tuple[str, str]:
    """A bisection's outcome and message."""
    commits, evidence = answer.candidates, f" ({answer.words})" if answer.words else ""
    if answer.limit:
        span = f"{len(commits):,} commits from {commits[0]} to {commits[-1]}"
        named = " ".join(commits) if len(commits) <= 5 else span
        return "stopped", f"{answer.limit}; the likeliest range: {named}{evidence}"
    if len(commits) > 1:
        return "range", f"untestable commits leave these as the first bad one: {' '.join(commits)}"
    what = f"the commit that moved {metric}" if metric else "first bad commit"
    return "found", f"{what}: {commits[0]}{evidence}"


def _describe(metric: Metric, found: Estimate) -> str:
    return f"{words.change(found.ratio, metric)}, a ratio of {found.low:.3f} to {found.high:.3f}"


def bisect(campaign: Campaign, console: Console, name: str, options: Options) -> int:
    if not campaign.spec.source:
        raise BadInput(f"{campaign.file} has no [source], so there are no commits to bisect")
    cell = campaign.one(name)
    if options.metric is not None and cell.spec.metric(options.metric) is None:
        known = [*cell.spec.metrics, *BUILT_IN] if cell.spec.run else []
        hint = nearest(options.metric, known)
        raise BadInput(f"--metric: {cell.id} has no metric `{options.metric}`{hint}")
    inputs = Inputs(campaign).read()

    async def main(engine: Engine) -> Bisection:
        row = await open_as_asked(engine, cell, options)
        engine.begin_sweep("bisect")
        in_use, tried = {each.revision for each in engine.ledger.rows.values()}, set[str]()
        for work, attempt in engine.pipeline.adoptable(engine.fingerprints):
            if attempt.trial:
                engine.plan.adopt(work, attempt, go_on=False)
                await engine.plan.wait_for(work.cell, work.scope)

        async def tidy() -> None:
            await engine.cleaner.retire(engine.fingerprints, lambda each, trial: trial and each not in tried)
            engine.cleaner.drop_checkouts(but=in_use | tried)

        await Bisector(engine, tidy, tried).bisect(row, cell, options, 0)
        await engine.pipeline.drained()
        await engine.notifier.finish("bisect", row.message or "", _exit(row))
        return row

    row = None
    while row is None:
        try:
            row = execute(campaign, campaign.with_needs([cell]), inputs, console, main)
        except Busy as busy:
            with campaign.read_ledger() as ledger:
                fingerprint = Fingerprints(campaign, inputs, ledger, as_last_run=True).of(cell, "")
            row = requests.ask(campaign, requests.Request(cell.id, fingerprint, options), console, busy)
    message = row.message or ""
    if row.outcome == "found" and not row.metric and message.endswith(")"):
        # Scripts take the hash from the end of the last line.
        message, _, evidence = message.removesuffix(")").partition(" (")
        console.say(evidence.capitalize())
    console.say(message)
    return _exit(row)


async def open_as_asked(engine: Engine, cell: Cell, options: Options) -> Bisection:
    """Open the bisection between the ends that the options give or, failing those, that the ledger knows."""
    sources, (good, bad) = engine.sources, _known_ends(engine, cell, options)
    if options.good is not None or options.bad is not None or not engine.campaign.follows(bad):
        newest, known = commits_of(await sources.newest()), commits_of(bad)
        commits = {name: known.get(name, commit) for name, commit in newest.items()}
        if options.bad is not None:
            commits[""] = await sources.resolve(options.bad)
        bad = make_revision(commits)
    if options.good is not None:
        good = await sources.resolve(options.good)
    return open_bisection(engine.ledger, cell, commit_of(good) or "", bad, options.metric)


def _exit(row: Bisection) -> Exit:
    return Exit.PASSED if row.outcome == "found" else Exit.FAILED


def _known_ends(engine: Engine, cell: Cell, options: Options) -> tuple[str, str]:
    """The revisions on either side of the cell's last regression, or of its metric's last step. Both may be empty."""
    ledger = engine.ledger
    if options.metric is None:
        ends = last_regression(cell, engine.loader, engine.fingerprints)
        lacking = f"no pass of {cell.id} that a failure follows"
    else:
        own = [each for each in ledger.changes() if (each.cell, each.metric) == (cell.id, options.metric)]
        ends = next(((each.before, each.since) for each in reversed(own) if each.before), None)
        lacking = f"no step that soak has found in {options.metric} of {cell.id}"
    if ends is None and options.good is None:
        raise BadInput(f"the ledger has {lacking}; give --good and --bad")
    return ends or ("", "")
