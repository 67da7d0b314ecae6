"""What went wrong with one cell, or changed in it, and between which revisions."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from outlast._campaign import words
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.state.steps import Move
from outlast._ledger.campaign.rows import Attempt, Change, Fault, commit_of


@dataclass(eq=False)
class Symptom:
    """One cell began to fail, or one of its metrics moved."""

    cell: Cell
    before: str | None  # the last revision without it; None if the cell never passed
    since: str  # the first with it; revisions are empty without a source
    attempt: int  # the first with it
    started: float  # that attempt's
    move: Move | None = None  # None for a failure
    stage: str = ""  # these two are of a failure
    reason: str = ""
    broke_bound: bool = False  # and so failed
    was_lost: bool = False  # which no bisection looks for
    stands: bool = True  # the cell has not recovered, or the metric has not moved back
    when: str = ""  # the sweep, round or time, for where no commit can be named
    edited: bool = False  # the job's definition or inputs changed along with the revision

    @property
    def kind(self) -> Hashable:
        """A key that is equal for symptoms that look alike."""
        if (move := self.move) is None:
            return self.cell.job, self.stage, self.reason
        rungs = (move.old, move.new) if move.metric == self.cell.spec.rung_metric else ()
        return self.cell.job, move.metric, move.rises, rungs

    @property
    def is_worse(self) -> bool:
        return self.move is None or self.move.is_worse(self.cell.spec)

    @property
    def ends(self) -> tuple[str, str]:
        """The source's commits in `before` and `since`. One that is not known is empty."""
        return commit_of(self.before or "") or "", commit_of(self.since) or ""

    @property
    def is_trouble(self) -> bool:
        """Whether it is surely for the worse, and still so."""
        return self.stands and self.is_worse and (self.move is None or self.move.sure)


def symptom_of(cell: Cell, change: Change) -> Symptom:
    move, when = Move.of(change), words.minute(change.started)
    return Symptom(cell, change.before, change.since, change.attempt, change.started, move, when=when)


def failure_of(cell: Cell, good: Attempt | None, bad: Attempt, fingerprints: Fingerprints) -> Symptom:
    """The symptom of a cell that last passed in `good`, and first failed in `bad`."""
    reason = bad.reason or bad.outcome
    symptom = Symptom(cell, None, bad.revision, bad.id, bad.started, stage=bad.stage, reason=reason)
    symptom.broke_bound, symptom.was_lost = bad.fault == Fault.BOUNDS, bad.outcome == "lost"
    if good:
        symptom.before = good.revision
        is_current = partial(fingerprints.is_current, cell)
        symptom.edited = good.definition != bad.definition or is_current(good) != is_current(bad)
    return symptom
