"""`outlast bisect`: the first commit at which a cell fails, or the one that moved a metric."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from functools import partial

from outlast._analysis.bisection import Inconclusive, Quality, Test
from outlast._analysis.bisection import bisect as search
from outlast._analysis.commit_tests import MetricTest, PassTest
from outlast._analysis.intervals import Estimate
from outlast._campaign import words
from outlast._campaign.backends.registry import Backends
from outlast._campaign.commands import requests
from outlast._campaign.commands.notify import Notifier
from outlast._campaign.commands.runner import emitter, execute
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.config.parse import nearest
from outlast._campaign.config.spec import BUILT_IN, Metric
from outlast._campaign.engine.builder import OnDemandBuilder
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.retire import Cleaner
from outlast._campaign.engine.source import GitError, Sources
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.engine.trash import Trash
from outlast._campaign.engine.trials import Trials
from outlast._campaign.events import BisectionEnded, CommitJudged, Emit, Noted
from outlast._campaign.state import bounds
from outlast._campaign.state.history import last_regression
from outlast._campaign.state.readings import Readings
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Bisection, commit_of, commits_of, make_revision
from outlast._system.errors import BadInput, Busy, Exit


def open_bisection(ledger: Ledger, cell: Cell, good: str, bad: str, metric: str | None = None) -> Bisection:
    """The unfinished one between these ends, or a new one."""
    for row in ledger.bisections():
        if (row.cell, row.good, row.bad, row.metric, row.outcome) == (cell.id, good, bad, metric, "running"):
            return row
    ledger.save(
        row := Bisection(ledger.next_id("bisections"), cell.id, good, bad, time.time(), metric=metric)
    )
    return row


@dataclass
class Bisector:
    """Runs stay in the ledger until a bisection ends, so one that is interrupted just starts again."""

    _campaign: Campaign
    _ledger: Ledger
    _builder: OnDemandBuilder
    _sources: Sources
    _emit: Emit
    _tidy: Callable[[], Awaitable[None]]
    revisions: set[str] = field(default_factory=set)  # those whose folders it still wants

    async def bisect(
        self, row: Bisection, cell: Cell, fingerprints: Fingerprints, repeats: int | None, rank: int
    ) -> None:
        """Fills in the row's outcome, candidates and message."""
        ledger, clone, bad = self._ledger, self._sources.clones[""], commit_of(row.bad) or ""
        readings = Readings(self._campaign, ledger)
        trials = Trials(
            row, cell, fingerprints, rank, ledger, self._builder, self._sources, readings, self.revisions
        )
        what = f"{row.metric} of {cell.id}" if row.metric else cell.id
        self._emit(Noted(f"Bisecting {what} between {row.good[:10]} (good) and {bad[:10]} (bad)"))
        try:
            if not self._campaign.follows(row.bad):
                raise Inconclusive("the companions are no longer those of the failing run")
            answer = await search(clone, self._test(row, cell, trials, repeats), row.good, bad)
            if found := len(answer.candidates) == 1:
                self._emit(Noted(await clone.describe(answer.candidates[0])))
        except (Inconclusive, GitError) as error:
            row.outcome, row.message = "failed", str(error)
        else:
            row.outcome, row.candidates = "found" if found else "range", " ".join(answer.candidates)
            if not found:
                row.message = f"untestable commits leave these as the first bad one: {row.candidates}"
            elif row.metric:
                row.message = f"the commit that moved {row.metric}: {row.candidates} ({answer.words})"
            else:
                row.message = f"first bad commit: {row.candidates}"
        self.revisions.clear()
        await self._tidy()
        trials.forget()
        ledger.save(row)
        self._emit(BisectionEnded(cell, row))

    def _test(self, row: Bisection, cell: Cell, trials: Trials, repeats: int | None) -> Test:
        job = cell.spec
        latest: dict[Quality, str] = {}

        async def tell(commit: str, quality: Quality, why: str | None) -> None:
            # The latest good commit and the latest bad one may be the two that a confirmation runs again.
            if quality is not Quality.UNTESTABLE and (row.metric or job.bounded):
                latest[quality] = commit
            self.revisions &= set(map(trials.revision, [*latest.values(), *[row.good] * bool(row.metric)]))
            await self._tidy()
            await self._ledger.committed()
            self._emit(CommitJudged(cell, commit, quality, why))

        if row.metric is None:
            breaches = partial(bounds.breaches, job) if job.bounded else None
            return PassTest(trials.run, tell, (repeats or job.repeats) if job.run else 1, breaches)
        if (metric := job.metric(row.metric)) is None:
            raise Inconclusive(f"{cell.id} no longer has the metric {row.metric}")
        return MetricTest(
            trials.run, tell, row.metric, metric.matters, partial(_describe, metric), repeats or 1
        )


def _describe(metric: Metric, found: Estimate) -> str:
    return f"{words.change(found.ratio, metric)}, a ratio of {found.low:.3f} to {found.high:.3f}"


@dataclass(frozen=True)
class Options:
    good: str | None = None
    bad: str | None = None
    repeats: int | None = None
    metric: str | None = None


def bisect(campaign: Campaign, console: Console, name: str, options: Options) -> int:
    if not campaign.spec.source:
        raise BadInput(f"{campaign.file} has no [source], so there are no commits to bisect")
    cell = campaign.one(name)
    if options.metric is not None and cell.spec.metric(options.metric) is None:
        known = [*cell.spec.metrics, *BUILT_IN] if cell.spec.run else []
        raise BadInput(
            f"--metric: {cell.id} has no metric `{options.metric}`{nearest(options.metric, known)}"
        )
    inputs = Inputs(campaign).read()

    async def main(ledger: Ledger, tasks: Tasks, trash: Trash, backends: Backends) -> Bisection:
        notifier = Notifier(campaign, ledger, tasks, backends.supervisors)
        emit = emitter(console, notifier.handle)
        fingerprints = ledger.fingerprints(campaign, inputs)
        sources = Sources(campaign, trash, backends.supervisors, emit)
        row = await open_as_asked(campaign, ledger, fingerprints, sources, cell, options)
        pipeline = Pipeline("bisect", campaign, ledger, tasks, trash, backends, emit)
        builder = OnDemandBuilder(campaign, ledger, pipeline)
        cleaner = Cleaner(campaign, ledger, trash, pipeline)
        in_use = {each.revision for each in ledger.rows.values()}
        for work, attempt in pipeline.adoptable(fingerprints):
            if attempt.trial:
                await builder.adopt(work, attempt).wait()

        async def tidy() -> None:
            await cleaner.retire(
                fingerprints, lambda revision, trial: trial and revision not in bisector.revisions
            )
            cleaner.drop_checkouts(but=in_use | bisector.revisions)

        bisector = Bisector(campaign, ledger, builder, sources, emit, tidy)
        await bisector.bisect(row, cell, fingerprints, options.repeats, 0)
        await pipeline.drained()
        await notifier.finish("bisect", row.message or "", _exit(row))
        return row

    row = None
    while row is None:
        try:
            row = execute(campaign, campaign.with_needs([cell]), console, main)
        except Busy as busy:
            with contextlib.closing(Reader.open(campaign.folder.ledger)) as ledger:
                fingerprint = Fingerprints(campaign, inputs, ledger).of(cell, "")
            row = requests.ask(
                campaign, requests.Request(cell.id, fingerprint, **asdict(options)), console, busy
            )
    console.say(row.message or "")
    return _exit(row)


async def open_as_asked(
    campaign: Campaign,
    ledger: Ledger,
    fingerprints: Fingerprints,
    sources: Sources,
    cell: Cell,
    options: Options,
) -> Bisection:
    known = _known_ends(campaign, ledger, fingerprints, cell, options)
    return open_bisection(ledger, cell, *await _ends(campaign, sources, *known, options), options.metric)


def _exit(row: Bisection) -> Exit:
    return Exit.PASSED if row.outcome == "found" else Exit.FAILED


def _known_ends(
    campaign: Campaign, ledger: Ledger, fingerprints: Fingerprints, cell: Cell, options: Options
) -> tuple[str, str]:
    """The revisions on either side of the cell's last regression, or of its metric's last step. Or none."""
    if options.metric is None:
        ends = last_regression(cell, ledger, fingerprints, Readings(campaign, ledger))
        lacking = f"no pass of {cell.id} that a failure follows"
    else:
        own = [each for each in ledger.changes() if (each.cell, each.metric) == (cell.id, options.metric)]
        ends = next(((each.before, each.since) for each in reversed(own) if each.before), None)
        lacking = f"no step that soak has found in {options.metric} of {cell.id}"
    if ends is None and options.good is None:
        raise BadInput(f"the ledger has {lacking}; give --good and --bad")
    return ends or ("", "")


async def _ends(
    campaign: Campaign, sources: Sources, good: str, bad: str, options: Options
) -> tuple[str, str]:
    """The good commit, and the bad revision."""
    if options.good is not None or options.bad is not None or not campaign.follows(bad):
        newest, known = commits_of(await sources.newest()), commits_of(bad)
        commits = {name: known.get(name, commit) for name, commit in newest.items()}
        if options.bad is not None:
            commits[""] = await sources.resolve(options.bad)
        bad = make_revision(commits)
    return commit_of(good) or "" if options.good is None else await sources.resolve(options.good), bad
