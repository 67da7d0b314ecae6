"""How attempts change a cell's standing, and what a standing means."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from pathlib import Path

import msgspec

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell, Group
from outlast._ledger.campaign.rows import Attempt, Folder, Stage, Standing

_SAMPLES = msgspec.json.Decoder(dict[str, list[float]])


class State(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SPENT = "spent"
    BLOCKED = "blocked"
    PENDING = "pending"
    RUNNING = "running"


def samples_of(standing: Standing) -> dict[str, list[float]]:
    return _SAMPLES.decode(standing.samples) if standing.samples else {}


def count_pass(standing: Standing, attempt: Attempt, values: dict[str, float]) -> None:
    """Of a run, or of the build of a job that has no run."""
    _conclude(standing, attempt)
    # In `soak` it replaces that repeat of the turn before, so a turn that is cancelled takes no pass away.
    standing.passes = max(standing.passes, attempt.repeat)
    samples = samples_of(standing)
    for name, value in values.items():
        samples.setdefault(name, [])[attempt.repeat - 1 : attempt.repeat] = [value]
    _set_samples(standing, samples)
    standing.tries, standing.reason = 0, None


def count_failure(standing: Standing, attempt: Attempt, *, use_try: bool = True) -> None:
    _conclude(standing, attempt)
    attempt.final = True
    if attempt.stage == Stage.RUN or attempt.round:
        kept = standing.passes = min(standing.passes, attempt.repeat - 1)
        _set_samples(standing, {name: each[:kept] for name, each in samples_of(standing).items() if kept})
    standing.tries += use_try
    standing.reason = attempt.reason or attempt.outcome


def count_lost(standing: Standing, attempt: Attempt) -> None:
    """A local attempt that a dead runner left open. It may be what took the machine down."""
    attempt.outcome, attempt.reason = "lost", "the runner died while it ran"
    if attempt.stage != Stage.CLEANUP and not attempt.trial:
        count_failure(standing, attempt)
        standing.alone = True


def _set_samples(standing: Standing, samples: dict[str, list[float]]) -> None:
    standing.samples = msgspec.json.encode(samples).decode() if samples else None


def _conclude(standing: Standing, attempt: Attempt) -> None:
    standing.attempt, standing.stage = attempt.id, attempt.stage
    standing.outcome, standing.rung = attempt.outcome, attempt.rung
    standing.next_rung, standing.alone = 1, False


def forget_tries(standing: Standing) -> None:
    standing.tries, standing.reason = 0, None


def forget_passes(standing: Standing) -> None:
    """The cell is to be made again, from an empty folder."""
    standing.passes, standing.samples = 0, None
    standing.folder, standing.next_rung = Folder.GONE, 1


def start_over(standing: Standing) -> None:
    forget_tries(standing)
    forget_passes(standing)


def has_passed(cell: Cell, standing: Standing) -> bool:
    return standing.passes >= cell.spec.passes_wanted


def is_spent(cell: Cell, standing: Standing) -> bool:
    return standing.tries >= cell.spec.max_tries and not has_passed(cell, standing)


def has_folder(campaign: Campaign, cell: Cell, standing: Standing) -> bool:
    folder = Path(campaign.folder.stage(cell.job, standing.fingerprint))
    return standing.folder == Folder.READY and folder.is_dir()


def blockers(
    needs_first: Iterable[Cell], stops: Callable[[Cell], bool], serves: Callable[[Cell], bool]
) -> dict[Cell, Cell]:
    """For each cell, a cell among its needs, or theirs, that `stops` it. One that `serves` needs no more."""
    found: dict[Cell, Cell] = {}
    by_group: dict[Group, Cell | None] = {}

    def in_group(cells: Sequence[Cell]) -> Cell | None:
        for cell in cells:
            if stops(cell):
                return cell
            if cell in found and not serves(cell):
                return found[cell]
        return None

    for cell in needs_first:
        for group in cell.needs:
            if group not in by_group:
                by_group[group] = in_group(group.cells)
            if (blocker := by_group[group]) is not None:
                found[cell] = blocker
                break
    return found
