"""What happens in the campaign runner. The engine emits these; the console and the debug log only listen."""

from collections.abc import Callable

from msgspec import Struct

from outlast._campaign.config.cells import Cell
from outlast._ledger.campaign.rows import Attempt, Bisection, CellState, Change


class SweepBegan(Struct):
    attempts: dict[str, int]  # by the fingerprint of each cell that is to do: how many it takes if all pass


class CellEnded(Struct):
    """A cell has passed, or has been set aside for the rest of the sweep."""

    fingerprint: str


class CellConcluded(Struct):
    """A cell has failed if its state has a reason, and otherwise passed. No retry is to come."""

    cell: Cell
    state: CellState


class ChangeFound(Struct):
    cell: Cell
    change: Change
    words: str
    for_the_worse: bool


class BisectionEnded(Struct):
    cell: Cell
    bisection: Bisection
    incident: str | None  # all that is known to come of the commit that it found


class AttemptStarted(Struct):
    attempt: Attempt
    cell: Cell
    adopted: bool = False  # from a dead runner


class AttemptQueued(Struct):
    attempt: Attempt


class AttemptEnded(Struct):
    """An attempt has ended, with a result or, in a stop, without one."""

    attempt: Attempt


class ResultCommitted(Struct):
    attempt: Attempt
    cell: Cell
    repeats: int


class TurnBlocked(Struct):
    cell: Cell
    revision: str
    cause: str | None


class CommitJudged(Struct):
    cell: Cell
    commit: str
    verdict: str  # good, bad or untestable
    why: str | None


class Noted(Struct):
    message: str


class Warned(Struct):
    message: str


_Progress = SweepBegan | CellEnded | AttemptStarted | AttemptQueued | AttemptEnded
_Finding = CellConcluded | ChangeFound | BisectionEnded
Event = _Progress | _Finding | ResultCommitted | TurnBlocked | CommitJudged | Noted | Warned
Emit = Callable[[Event], None]
