"""The state of every cell, as `status`, the end of a sweep and reports show it. Reading changes nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from outlast._analysis.intervals import median
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.config.needs import blockers
from outlast._campaign.state import cell_state, steps
from outlast._campaign.state.blame import Blame, Suspects, trials_of
from outlast._campaign.state.cell_state import State, has_passed
from outlast._campaign.state.commits import Commits
from outlast._campaign.state.loading import Loader
from outlast._campaign.state.step_words import describe_step
from outlast._campaign.state.symptoms import symptom_of
from outlast._campaign.words import describe_job, on_rung, spread
from outlast._ledger.campaign import rows
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, CellState, Change, Folder, Machine, Stage, commit_of
from outlast._system.grouping import grouped_by
from outlast._system.quantities import counted, some_of

_UNKNOWN = Machine(0, "", "", "", "")


class Measure(Struct):
    """One metric over a cell's latest set of repeats."""

    unit: str
    samples: list[float]
    median: float
    cv: float | None  # the samples' standard deviation over their mean; None for a single one


class CellStatus(Struct):
    cell: Cell
    state: State
    stored: CellState
    running: Attempt | None = None
    blocker: Cell | None = None  # the need that blocks it, or for whose sake it is skipped
    changes: tuple[tuple[Change, str], ...] = ()  # the last step in each metric, and words for it

    @property
    def rung(self) -> int:
        """The rung that its metrics are of."""
        return cell_state.usual_rung(cell_state.rungs_of(self.stored))

    @property
    def reason(self) -> str | None:
        if self.state is State.BLOCKED and self.blocker:
            return f"needs {self.blocker.id}"
        if self.state is State.RUNNING and self.running:
            return self.running.waiting
        if self.state is State.SKIPPED:
            return self._why_skipped()
        return self.stored.reason if self.state in (State.FAILED, State.SPENT) else None

    def _why_skipped(self) -> str | None:
        cell, stored = self.cell, self.stored
        if cell.expected and cell_state.failed_as_expected(cell, stored):
            return f"expected failure ({cell.expected.reason}): {stored.reason}"
        if cell_state.is_skipped_for_need(cell, stored):
            return f"needs {self.blocker.id}, which was skipped" if self.blocker else None
        return cell.unavailable or ("its build skipped it" if stored.stage == Stage.BUILD else None)

    @property
    def passed_unexpectedly(self) -> bool:
        return self.state is State.PASSED and self.cell.expected is not None

    @property
    def unmet_references(self) -> list[str]:
        """The keys that have references of their own, and no value in a set that has passed."""
        metrics = self.cell.spec.metrics if self.state is State.PASSED else {}
        wanted = [f"{name}:{key}" for name, metric in metrics.items() for key in metric.for_keys]
        measured = cell_state.samples_of(self.stored, any_rung=True) if wanted else {}
        return [name for name in wanted if name not in measured]

    @property
    def metrics(self) -> dict[str, Measure]:
        return {
            name: Measure(self.cell.spec.unit(name), samples, median(samples), spread(samples))
            for name, samples in cell_state.samples_of(self.stored).items()
        }

    @property
    def is_shown(self) -> bool:
        """Whether to show it. A lister is outlast's own cell, and of no interest once it has passed."""
        return self.state is not State.PASSED or not self.cell.is_lister

    @property
    def is_whole(self) -> bool:
        """Whether it has all its samples. So has a set that broke a bound, which is the one that people look for."""
        stored = self.stored
        is_done = cell_state.is_whole(self.cell.spec, stored, stored.passes)
        return is_done or (stored.passes == 0 and stored.samples is not None)

    @property
    def note(self) -> str:
        """What a person wants to know besides the state."""
        job, stored = self.cell.spec, self.stored
        if self.state is State.PASSED and not job.ladder:
            return "; ".join(self.caveats)
        notes = []
        if self.running and self.state is State.RUNNING:
            rungs = len(job.ladder) if self.running.stage == Stage.RUN else 1
            notes += [on_rung(self.running.stage, self.running.rung, rungs), describe_job(self.running)]
        elif self.state in (State.PASSED, State.FAILED, State.SPENT):
            if stored.stage == Stage.RUN and len(job.ladder) > 1:
                notes.append(on_rung(stored.outcome or "", stored.rung, len(job.ladder)))
            elif stored.stage == Stage.BUILD and job.run:
                notes.append("build")
        elif self.state is State.PENDING and self.cell.is_lister:
            notes.append("its values have yet to be listed")
        if self.state is not State.RUNNING and self.reason:
            notes = [": ".join([*notes, self.reason])]
        if stored.tries and self.state not in (State.PASSED, State.SKIPPED):
            notes.append(f"{stored.tries} of {job.max_tries} tries used")
        if 0 < stored.passes < job.passes_wanted:
            notes.append(f"{stored.passes} of {job.passes_wanted} repeats")
        return "; ".join(filter(None, [*notes, *self.caveats]))

    @property
    def caveats(self) -> list[str]:
        """What the word `passed` would hide."""
        job, stored = self.cell.spec, self.stored
        found = []
        if self.state is State.PASSED and stored.failures:
            found.append(f"after {counted(stored.failures, 'failed try', 'failed tries')}")
        if self.state is State.PASSED and (loose := cell_state.imprecise(job, stored, stored.passes)):
            found.append(f"{', '.join(loose)} not known to ±{100 * (job.precision or 0):g}% at max_repeats")
        rungs = cell_state.rungs_of(stored) if stored.rungs else []
        if rungs and (others := len(rungs) - rungs.count(self.rung)):
            found.append(f"values are of rung {self.rung}, without {counted(others, 'repeat')} on another")
        if self.passed_unexpectedly and self.cell.expected:
            found.append(f"it was expected to fail ({self.cell.expected.reason})")
        if unmet := self.unmet_references:
            found.append(f"a reference judged nothing, since there is no {some_of(unmet, 5)}")
        return found + [words for _, words in self.changes]


def assess(
    cells: Sequence[Cell],
    needs_first: Sequence[Cell],
    states: Mapping[Cell, CellState],
    running: Iterable[Attempt] = (),
) -> list[CellStatus]:
    """The status of `cells` at one revision. `needs_first` holds them and their needs."""
    under_way = {attempt.fingerprint: attempt for attempt in running if attempt.stage != Stage.CLEANUP}

    def failed(cell: Cell) -> bool:
        stored = states[cell]
        return bool(stored.reason) and not has_passed(cell, stored) and stored.fingerprint not in under_way

    def serves(cell: Cell) -> bool:
        return has_passed(cell, states[cell]) and states[cell].folder == Folder.READY

    blocked = blockers(needs_first, failed, serves)
    statuses = []
    for cell in cells:
        stored = states[cell]
        attempt = under_way.get(stored.fingerprint)
        if attempt:
            state = State.RUNNING
        elif has_passed(cell, stored):
            state = State.SKIPPED if cell_state.has_no_verdict(cell, stored) else State.PASSED
        elif cell_state.is_spent(cell, stored):
            state = State.SPENT
        elif cell in blocked:
            state = State.BLOCKED
        else:
            state = State.FAILED if stored.reason else State.PENDING
        blocker = blocked.get(cell)
        if cell_state.is_skipped_for_need(cell, stored):
            blocker = cell_state.skipping_need(cell, states)
        statuses.append(CellStatus(cell, state, stored, attempt, blocker))
    return statuses


def metric_names(statuses: Sequence[CellStatus]) -> list[str]:
    """The metrics of one job's cells. One that has keys gives way to a name for each."""
    job = statuses[0].cell.spec
    # A reference may have given some cells a built-in metric.
    by_metric: dict[str, list[str]] = {name: [] for each in statuses for name in each.cell.spec.metrics}
    if any(metric.has_keys for metric in job.metrics.values()):
        for name in dict.fromkeys(name for each in statuses for name in cell_state.samples_of(each.stored)):
            if (owner := job.owner(name)) is not None:
                by_metric[owner].append(name)
    return [each for name, own in by_metric.items() for each in own or [name]]


def has_spread(statuses: Iterable[CellStatus]) -> bool:
    return any(status.stored.runs > 1 and status.stored.samples for status in statuses)


def count_states(cells: Iterable[CellStatus]) -> dict[str, int]:
    counted = Counter(status.state for status in cells)
    return {state.value: counted[state] for state in State}


class Status:
    """The campaign as its ledger has it now. A dead runner's local attempts show as lost."""

    def __init__(self, campaign: Campaign, ledger: Reader) -> None:
        self.campaign = campaign
        self.ledger = ledger
        self.fingerprints = Fingerprints(campaign, Inputs(campaign).read(), ledger, as_last_run=True)
        self.loader = Loader(campaign, ledger)
        self.running, self.lost = split_open_attempts(campaign, ledger)
        revisions = {row.id: row.revision for row in ledger.cells().values()} if campaign.spec.source else {}
        by_revision = grouped_by(campaign.cells, lambda cell: revisions.get(cell.id, ""))
        self.cells = [status for each in by_revision.items() for status in self.at(*each)]
        self.cells.sort(key=lambda status: status.cell.index)
        self._by_id = {status.cell.id: status for status in self.cells}
        self._add_changes()

    def attempts(self) -> Iterator[Attempt]:
        """Every attempt in the ledger, oldest first, of whatever definition and commit."""
        return map(self._as_judged, self.ledger.attempts())

    def latest_attempts(self, cell: Cell) -> Iterator[Attempt]:
        return map(self._as_judged, self.ledger.latest_attempts(cell.id))

    def tests(self, status: CellStatus) -> list[rows.TestCase]:
        """The tests of the run that the cell's state rests on."""
        rests = status.stored.attempt and (status.stored.reason or has_passed(status.cell, status.stored))
        return self.ledger.tests(status.stored.attempt or 0) if status.cell.spec.results and rests else []

    def _as_judged(self, attempt: Attempt) -> Attempt:
        """The attempt as today's keys judge it, if it ran today's commands."""
        if attempt.id in self.lost or (status := self._by_id.get(attempt.cell)) is None:
            return self.lost.get(attempt.id, attempt)
        cell, stored = status.cell, status.stored
        edited = attempt.definition != self.fingerprints.definition(cell)[0]
        if (edited or attempt.reread) and self.fingerprints.is_current(cell, attempt):
            attempt = self.loader.readings.today(cell, attempt)
        # The attempt passed, but its set of repeats has failed.
        if attempt.id == stored.attempt and stored.reason and attempt.outcome == "passed":
            return replace(attempt, outcome="failed", reason=stored.reason, final=True)
        return attempt

    def _add_changes(self) -> None:
        changes = list(steps.standing(self.campaign.cells, self.ledger, self.fingerprints))
        bisections = self.ledger.bisections() if changes else []
        trials = partial(trials_of, self.loader, self.fingerprints)
        blame = Blame(Commits(self.campaign, ()), bisections, trials) if bisections else None
        for cell, change in changes:
            symptom = symptom_of(cell, change)
            suspects = blame.suspects(symptom) if blame else Suspects()
            self.cells[cell.index].changes += ((change, describe_step(symptom, suspects)),)

    def at(self, revision: str, cells: Sequence[Cell]) -> list[CellStatus]:
        needs_first = self.campaign.with_needs(cells)
        scope = Scope(self.fingerprints, revision)
        if self.campaign.follows(revision):
            states = self.loader.load(scope, needs_first, self.lost.values())
        else:  # a pass from before the source or a companion was added says nothing of today's campaign
            states = {cell: CellState(scope.fingerprint(cell), cell.id, revision) for cell in needs_first}
        return assess(cells, needs_first, states, self.running)


def split_open_attempts(campaign: Campaign, ledger: Reader) -> tuple[list[Attempt], dict[int, Attempt]]:
    """The open attempts that may be running, and by id those that died with their runner."""
    # Asked before and after, since a runner may come or go in between.
    alive = campaign.folder.commands_alive()
    attempts = ledger.open_attempts()
    if alive or campaign.folder.commands_alive():
        return attempts, {}
    lost = {attempt.id: attempt for attempt in attempts if attempt.token is None}
    for attempt in lost.values():
        cell_state.count_lost(CellState(attempt.fingerprint, attempt.cell, attempt.revision), attempt)
    queued = [attempt for attempt in attempts if attempt.token]
    for attempt in queued:
        attempt.waiting = attempt.waiting and f"{attempt.waiting}, when a sweep last looked"
    return queued, lost


def cell_json(
    status: CellStatus, attempts: Iterable[Attempt], campaign: Campaign, machines: Mapping[int, Machine]
) -> dict[str, Any]:
    return {
        "id": status.cell.id,
        "job": status.cell.job,
        "params": status.cell.plain_params,
        "state": status.state,
        "tries": status.stored.tries,
        "reason": status.reason,
        "commit": commit_of(status.stored.revision),
        "metrics": status.metrics,
        "failed_tries": status.stored.failures,
        "changes": [change_json(change, words) for change, words in status.changes],
        "attempts": [
            {
                "stage": attempt.stage,
                "repeat": attempt.repeat,
                "rung": attempt.rung,
                "outcome": attempt.outcome,
                "reason": attempt.reason or attempt.waiting,
                "commit": commit_of(attempt.revision),
                "seconds": attempt.seconds,
                "log": campaign.folder.log(attempt.id),
                "started": attempt.started,
                "sweep": attempt.sweep,
                "round": attempt.round,
                "bisect": bool(attempt.trial),
                "partition": attempt.partition,
                "job_id": attempt.job_id,
                "metrics": attempt.values,
                **usage_json(attempt, machines),
            }
            for attempt in attempts
        ],
    }


def change_json(change: Change, words: str) -> dict[str, Any]:
    return {
        "metric": change.metric,
        "old": change.old,
        "new": change.new,
        "before": commit_of(change.before),
        "since": commit_of(change.since),
        "message": words,
    }


def usage_json(attempt: Attempt, machines: Mapping[int, Machine]) -> dict[str, Any]:
    machine = machines.get(attempt.machine or 0, _UNKNOWN)
    return {
        "cpu_time": attempt.cpu_seconds,
        "peak_memory": attempt.peak_bytes,
        "host": machine.host or None,
        "cpu_model": machine.cpu or None,
        "governor": machine.governor or None,
        "kernel": machine.kernel or None,
        "load": attempt.load,
    }
