"""A cell at one revision, on its way through its stages."""

from collections.abc import Container

from msgspec import Struct

from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.state import cell_state
from outlast._ledger.campaign.rows import CellState, Folder


class Work(Struct, eq=False):
    """A cell that is being taken through its stages."""

    cell: Cell
    scope: Scope
    state: CellState
    blocker: "Work | None" = None  # the need whose failure kept it from starting
    rank: int = 0
    repeats: int | None = None  # instead of the job's
    retries_used: int = 0
    turn_passes: int | None = None  # in `soak`, where `state` also has an earlier turn's
    warmed: int = 0  # warm-ups made. No ledger has it: after a stop the machine is cold again
    rewinds: bool = False  # its next run is to find its folders as its build left them
    only_builds: bool = False  # afresh, for a bisection that looks for a broken build
    restarted: bool = False  # an attempt was made again because an input was written while it ran
    stuck_since: float | None = None  # when one of its jobs was first seen to wait for a node that is down
    skipped_needs: Container[Cell] = ()  # those that have made nothing, and so give it no folder

    @property
    def passes_wanted(self) -> int:
        return self.cell.spec.passes_wanted if self.repeats is None else self.repeats

    @property
    def passed(self) -> bool:
        if self.repeats is not None:
            return self.passes >= self.repeats
        is_expected = cell_state.failed_as_expected(self.cell, self.state)
        return is_expected or cell_state.is_whole(self.cell.spec, self.state, self.passes)

    @property
    def next_repeat(self) -> int:
        return 0 if self.warmed < self.cell.spec.warmup else self.passes + 1

    @property
    def passes(self) -> int:
        return self.state.passes if self.turn_passes is None else self.turn_passes

    @property
    def attempts_left(self) -> int:
        """How many more attempts it takes if all of them pass."""
        job = self.cell.spec
        builds = bool(job.build and job.run and self.state.folder != Folder.READY)
        return builds + job.warmup + max(self.passes_wanted - self.passes, 1)

    @property
    def outdated(self) -> bool:
        """Whether its inputs are no longer those in its fingerprint."""
        return self.cell.job in self.scope.fingerprints.inputs.changed

    def needed_fingerprints(self, jobs: Container[str]) -> set[str]:
        """The fingerprints of the cells of these jobs that it needs."""
        groups = (group for group in self.cell.needs if group.job in jobs)
        return {self.scope.fingerprint(cell) for group in groups for cell in group.cells}

    def begin_turn(self, *, keep_build: bool) -> None:
        """Have `soak` run it again. Its earlier passes stand until this turn's replace them."""
        self.turn_passes = 0
        cell_state.begin_turn(self.cell, self.state, keep_folder=keep_build and bool(self.cell.spec.build))
