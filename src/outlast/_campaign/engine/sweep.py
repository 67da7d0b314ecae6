"""One sweep: it gives the plan all that is to do, and cleans cells up once their dependants have passed."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.config.needs import memberships
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.work import Work
from outlast._campaign.events import CellEnded, SweepBegan
from outlast._campaign.state.cell_state import has_passed
from outlast._campaign.state.loading import States
from outlast._campaign.state.to_do import in_order
from outlast._ledger.campaign.rows import Attempt, Folder


class Sweep:
    def __init__(
        self, engine: Engine, scope: Scope, states: States, to_do: Sequence[Cell], cleans: bool
    ) -> None:
        """`states` has all the campaign's cells. Nothing `cleans` while cells that may need it are unlisted."""
        self._engine, self._scope, self._states, self._cleans = engine, scope, states, cleans
        ordered = enumerate(in_order(to_do, states, engine.ledger))
        self.works = {cell: Work(cell, scope, states[cell], rank=rank) for rank, cell in ordered}
        self._groups_of = memberships(states)
        # For cleaning up: the cells, selected or not, that may still use each group's folders.
        self._users_left: Counter[Group] = Counter()
        self._users: set[Cell] = set()
        self._cleaning: set[Cell] = set()
        self._still_running: set[Cell] = set()  # not to do, but a dead runner's job runs them once more

    def begin(self, selected: Sequence[Cell], adopted: Iterable[tuple[Work, Attempt]]) -> None:
        engine, works, states = self._engine, self.works, self._states
        queued = {attempt.fingerprint for attempt in engine.ledger.open_attempts()}
        self._still_running = {cell for cell in states if states[cell].fingerprint in queued} - works.keys()
        self._users = {cell for cell in states if cell.needs and (cell in works or not self._passed(cell))}
        self._users_left.update(group for cell in self._users for group in cell.needs)
        engine.emit(SweepBegan({work.state.fingerprint: work.attempts_left for work in works.values()}))

        running, extra = {}, self._still_running.intersection(selected)
        for found, attempt in adopted:
            is_ours = found.state.fingerprint == self._scope.fingerprint(found.cell)
            if is_ours and found.cell in works:
                running[works[found.cell]] = attempt
                continue
            if is_ours:
                found.state = self._states[found.cell]
            on_end = self._ended_again if is_ours and found.cell in extra else None
            engine.plan.adopt(found, attempt, on_end, go_on=False)
        engine.plan.add(list(works.values()), self._ended, running=running)
        for cell in reversed(selected):
            self._clean_if_unused(cell)

    def _passed(self, cell: Cell) -> bool:
        return has_passed(cell, self._states[cell]) and cell not in self._still_running

    def _ended(self, work: Work) -> None:
        self._engine.emit(CellEnded(work.state.fingerprint))
        if work.passed:
            self._wind_down(work.cell)

    def _ended_again(self, work: Work) -> None:
        self._still_running.discard(work.cell)
        if self._passed(work.cell):
            self._wind_down(work.cell)

    def _wind_down(self, cell: Cell) -> None:
        # Where it can, a cell is cleaned up before its needs, whose folders its cleanup may use.
        if not self._clean_if_unused(cell):
            self._done_using(cell)

    def _clean_if_unused(self, cell: Cell) -> bool:
        if cell in self._cleaning or any(self._users_left[group] for group in self._groups_of.get(cell, ())):
            return False
        if not self._cleans or not self._passed(cell) or self._states[cell].folder == Folder.GONE:
            return False
        self._cleaning.add(cell)
        work = Work(cell, self._scope, self._states[cell])
        self._engine.pipeline.clean(work, partial(self._done_using, cell))
        return True

    def _done_using(self, cell: Cell) -> None:
        if cell in self._users:
            self._users.remove(cell)
            for group in cell.needs:
                self._users_left[group] -= 1
                if not self._users_left[group]:
                    for member in group.cells:
                        self._clean_if_unused(member)
