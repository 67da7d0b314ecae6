"""The state of every cell, as `status`, the end of a sweep and reports show it. Reading changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.config.needs import blockers
from outlast._campaign.state import cell_state
from outlast._campaign.state.cell_state import State, has_passed
from outlast._campaign.state.words import describe_job, on_rung, spread
from outlast._ledger.campaign import locks
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, CellState, Folder, Stage, commit_of


class Measure(Struct):
    """One metric over a cell's passing repeats."""

    unit: str
    samples: list[float]
    median: float
    cv: float | None  # the samples' standard deviation over their mean; None for a single one


class CellStatus(Struct):
    cell: Cell
    state: State
    stored: CellState
    running: Attempt | None = None
    blocker: Cell | None = None

    @property
    def reason(self) -> str | None:
        if self.state is State.BLOCKED and self.blocker:
            return f"needs {self.blocker.id}"
        if self.state is State.RUNNING and self.running:
            return self.running.waiting
        return self.stored.reason if self.state in (State.FAILED, State.SPENT) else None

    @property
    def metrics(self) -> dict[str, Measure]:
        return {
            name: Measure(self.cell.spec.metrics[name].unit, samples, _median(samples), spread(samples))
            for name, samples in cell_state.samples_of(self.stored).items()
        }

    @property
    def note(self) -> str:
        """What a person wants to know besides the state."""
        job, stored = self.cell.spec, self.stored
        if self.state is State.PASSED and not job.ladder:
            return ""
        notes = []
        if self.running and self.state is State.RUNNING:
            rung = self.running.stage == Stage.RUN and len(job.ladder) > 1
            notes += [on_rung(self.running.stage, self.running.rung, 1 + rung), describe_job(self.running)]
        elif self.state in (State.PASSED, State.FAILED, State.SPENT):
            if stored.stage == Stage.RUN and len(job.ladder) > 1:
                notes.append(on_rung(stored.outcome or "", stored.rung, len(job.ladder)))
            elif stored.stage == Stage.BUILD and job.run:
                notes.append("build")
        if self.state is not State.RUNNING and self.reason:
            notes = [": ".join([*notes, self.reason])]
        if stored.tries and self.state is not State.PASSED:
            notes.append(f"{stored.tries} of {job.max_tries} tries used")
        if 0 < stored.passes < job.passes_wanted:
            notes.append(f"{stored.passes} of {job.passes_wanted} repeats")
        return "; ".join(filter(None, notes))


def _median(samples: Sequence[float]) -> float:
    ordered, middle = sorted(samples), len(samples) // 2
    # Unlike `statistics.median`, this cannot overflow.
    return ordered[middle] if len(ordered) % 2 else ordered[middle - 1] / 2 + ordered[middle] / 2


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
            state = State.PASSED
        elif cell_state.is_spent(cell, stored):
            state = State.SPENT
        elif cell in blocked:
            state = State.BLOCKED
        else:
            state = State.FAILED if stored.reason else State.PENDING
        statuses.append(CellStatus(cell, state, stored, attempt, blocked.get(cell)))
    return statuses


def count_states(cells: Iterable[CellStatus]) -> dict[str, int]:
    counted = Counter(status.state for status in cells)
    return {state.value: counted[state] for state in State}


class Status:
    """The campaign as its ledger has it now. A dead runner's local attempts show as lost."""

    def __init__(self, campaign: Campaign, ledger: Reader) -> None:
        self.campaign = campaign
        self.ledger = ledger
        self.fingerprints = Fingerprints(campaign, Inputs(campaign).read())
        self.running, self.lost = split_open_attempts(campaign, ledger)
        by_revision: dict[str, list[Cell]] = defaultdict(list)
        rows = ledger.cells() if campaign.spec.source else {}
        for cell in campaign.cells:
            by_revision[row.revision if (row := rows.get(cell.id)) else ""].append(cell)
        self.cells = [status for each in by_revision.items() for status in self._at(*each)]
        self.cells.sort(key=lambda status: status.cell.index)

    def attempts(self) -> Iterator[Attempt]:
        """Every attempt in the ledger, oldest first, of whatever definition and commit."""
        return (self.lost.get(attempt.id, attempt) for attempt in self.ledger.attempts())

    def latest_attempts(self, cell: Cell) -> Iterator[Attempt]:
        return (self.lost.get(attempt.id, attempt) for attempt in self.ledger.latest_attempts(cell.id))

    def _at(self, revision: str, cells: Sequence[Cell]) -> list[CellStatus]:
        needs_first = self.campaign.with_needs(cells)
        scope = Scope(self.fingerprints, revision)
        if self.campaign.follows(revision):
            states = cell_state.load_states(self.ledger, scope, needs_first, self.lost.values())
        else:  # a pass from before the source or a companion was added says nothing of today's campaign
            states = {cell: CellState(scope.fingerprint(cell), cell.id, revision) for cell in needs_first}
        return assess(cells, needs_first, states, self.running)


def split_open_attempts(campaign: Campaign, ledger: Reader) -> tuple[list[Attempt], dict[int, Attempt]]:
    """Those that may be running, and by id those that died with their runner."""
    # Asked before and after, since a runner may come or go in between.
    alive = locks.commands_alive(campaign.folder.root)
    attempts = ledger.open_attempts()
    if alive or locks.commands_alive(campaign.folder.root):
        return attempts, {}
    lost = {attempt.id: attempt for attempt in attempts if attempt.token is None}
    for attempt in lost.values():
        cell_state.count_lost(CellState(attempt.fingerprint, attempt.cell, attempt.revision), attempt)
    queued = [attempt for attempt in attempts if attempt.token]
    for attempt in queued:
        attempt.waiting = attempt.waiting and f"{attempt.waiting}, when a sweep last looked"
    return queued, lost


def cell_json(status: CellStatus, attempts: Iterable[Attempt], campaign: Campaign) -> dict[str, Any]:
    return {
        "id": status.cell.id,
        "job": status.cell.job,
        "params": status.cell.plain_params,
        "state": status.state,
        "tries": status.stored.tries,
        "reason": status.reason,
        "commit": commit_of(status.stored.revision),
        "metrics": status.metrics,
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
            }
            for attempt in attempts
        ],
    }
