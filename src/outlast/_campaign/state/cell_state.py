"""How attempts change a cell's state in the ledger, and what that state means."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path

import msgspec

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, CellState, Folder, Stage

_SAMPLES = msgspec.json.Decoder(dict[str, list[float]])


class State(StrEnum):
    """A cell's state in one word, as `status` shows it."""

    PASSED = "passed"
    FAILED = "failed"
    SPENT = "spent"
    BLOCKED = "blocked"
    PENDING = "pending"
    RUNNING = "running"


def load_states(
    ledger: Reader, scope: Scope, cells: Sequence[Cell], lost: Iterable[Attempt] = ()
) -> dict[Cell, CellState]:
    """Each cell's, as the next runner will find it once it has counted the `lost` attempts."""
    fingerprints = [scope.fingerprint(cell) for cell in cells]
    known = ledger.cell_states(fingerprints)
    for attempt in lost:
        if attempt.fingerprint in known:
            count_lost(known[attempt.fingerprint], attempt)
    return {
        cell: known.get(fingerprint) or CellState(fingerprint, cell.id, scope.revision)
        for cell, fingerprint in zip(cells, fingerprints, strict=True)
    }


def samples_of(state: CellState) -> dict[str, list[float]]:
    return _SAMPLES.decode(state.samples) if state.samples else {}


def count_pass(state: CellState, attempt: Attempt) -> None:
    """Of a run, or of the build of a job that has no run."""
    _conclude(state, attempt)
    # In `soak` it replaces that repeat of the turn before, so a turn that is cancelled takes no pass away.
    state.passes = max(state.passes, attempt.repeat)
    samples = samples_of(state)
    for name, value in attempt.values.items():
        samples.setdefault(name, [])[attempt.repeat - 1 : attempt.repeat] = [value]
    _set_samples(state, samples)
    forget_tries(state)


def count_failure(state: CellState, attempt: Attempt, *, use_try: bool = True) -> None:
    _conclude(state, attempt)
    attempt.final = True
    if attempt.stage == Stage.RUN or attempt.round:
        kept = state.passes = min(state.passes, attempt.repeat - 1)
        _set_samples(state, {name: each[:kept] for name, each in samples_of(state).items() if kept})
    state.tries += use_try
    state.reason = attempt.reason or attempt.outcome


def count_lost(state: CellState, attempt: Attempt) -> None:
    """A local attempt that a dead runner left open. It may be what took the machine down."""
    attempt.outcome, attempt.reason = "lost", "the runner died while it ran"
    if attempt.counts:
        count_failure(state, attempt)
        state.alone = True


def _set_samples(state: CellState, samples: dict[str, list[float]]) -> None:
    state.samples = msgspec.json.encode(samples).decode() if samples else None


def _conclude(state: CellState, attempt: Attempt) -> None:
    state.attempt, state.stage = attempt.id, attempt.stage
    state.outcome, state.rung = attempt.outcome, attempt.rung
    state.next_rung, state.alone = 1, False


def forget_tries(state: CellState) -> None:
    state.tries, state.reason = 0, None


def forget_passes(state: CellState) -> None:
    """The cell is to be made again, from an empty folder."""
    state.passes, state.samples = 0, None
    state.folder, state.next_rung = Folder.GONE, 1


def start_over(state: CellState) -> None:
    forget_tries(state)
    forget_passes(state)


def has_passed(cell: Cell, state: CellState) -> bool:
    return state.passes >= cell.spec.passes_wanted


def is_spent(cell: Cell, state: CellState) -> bool:
    return state.tries >= cell.spec.max_tries and not has_passed(cell, state)


def has_folder(campaign: Campaign, cell: Cell, state: CellState) -> bool:
    folder = Path(campaign.folder.stage(cell.job, state.fingerprint))
    return state.folder == Folder.READY and folder.is_dir()
