"""One sweep: cells start once their needs have passed, and are cleaned up once their dependants have."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.config.needs import Waiting, memberships
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.work import Work
from outlast._campaign.events import CellEnded, Emit, SweepBegan
from outlast._campaign.state.cell_state import forget_passes, has_passed
from outlast._ledger.campaign.rows import Attempt, CellState, Folder
from outlast._system import debug_log


@dataclass
class Sweep:
    _ledger: Ledger
    _pipeline: Pipeline
    _emit: Emit
    _scope: Scope
    _states: Mapping[Cell, CellState]  # of all the campaign's cells, in the file's order
    _to_do: Sequence[Cell]
    _cleans: bool = True  # not while cells that will need these folders have yet to be listed

    def __post_init__(self) -> None:
        self._places = self._longest_first()
        self._works = {cell: self._work(cell) for cell in self._to_do}
        self._groups_of = memberships(self._states)
        self._waiting = Waiting(self._to_do, self._groups_of)
        # For cleaning up: the cells, selected or not, that may still use each group's folders.
        self._users_left: Counter[Group] = Counter()
        self._users: set[Cell] = set()
        self._cleaning: set[Cell] = set()
        self._still_running: set[Cell] = set()  # not to do, but a dead runner's job runs them once more

    @property
    def works(self) -> list[Work]:
        """Those that have not started."""
        return list(self._works.values())

    def begin(self, selected: Sequence[Cell], adopted: Iterable[tuple[Work, Attempt]]) -> None:
        works = self._works
        for work in works.values():
            if work.passed:
                forget_passes(work.state)
                self._ledger.save(work.state)
        if queued := {attempt.fingerprint for attempt in self._ledger.open_attempts()}:
            running = {cell for cell, state in self._states.items() if state.fingerprint in queued}
            self._still_running = running.difference(works)
        self._users = {cell for cell in self._states if cell.needs and not self._passed(cell)}
        self._users_left.update(group for cell in self._users for group in cell.needs)
        passed = [cell for cell in selected if self._passed(cell) and self._has_folder(cell)]
        self._emit(SweepBegan({work.state.fingerprint: work.attempts_left for work in works.values()}))

        extra = self._still_running.intersection(selected)
        for found, attempt in adopted:
            if found.scope.fingerprint(found.cell) == self._scope.fingerprint(found.cell):
                found.state = self._states[found.cell]
                if own := works.pop(found.cell, None):
                    self._pipeline.adopt(own, attempt, go_on=True)
                    continue
                if found.cell in extra:
                    found.on_end = self._ended_again
            self._pipeline.adopt(found, attempt, go_on=False)
        self._pipeline.start([works.pop(cell) for cell in list(works) if not self._waiting.hold(cell)])
        if log := debug_log.logger("needs"):
            for cell in works:
                log.debug("%s waits for cells of %s", cell.id, ", ".join(group.job for group in cell.needs))
        for cell in reversed(passed):
            self._clean_if_unused(cell)

    def _longest_first(self) -> dict[Cell, int]:
        """Listed cells have no order that the user chose, so they swap places. New ones may be the longest."""
        by_job = defaultdict(list)
        for cell in self._to_do:
            if cell.lister:
                by_job[cell.job].append(cell)
        places: dict[Cell, int] = {}
        for cells in by_job.values():
            longest = sorted(cells, key=lambda cell: -(self._ledger.last_seconds(cell.id) or math.inf))
            places |= zip(longest, sorted(cell.index for cell in cells), strict=True)
        return places

    def _work(self, cell: Cell) -> Work:
        state = self._states[cell]
        return Work(
            cell,
            self._scope,
            state,
            self._ended,
            state.tries * len(self._states) + self._places.get(cell, cell.index),
        )

    def _passed(self, cell: Cell) -> bool:
        return has_passed(cell, self._states[cell]) and cell not in self._still_running

    def _has_folder(self, cell: Cell) -> bool:
        return self._states[cell].folder != Folder.GONE

    def _ended(self, work: Work) -> None:
        self._emit(CellEnded(work.cell, work.state.fingerprint))
        if work.passed:
            self._pipeline.start([self._works.pop(cell) for cell in self._waiting.passed(work.cell)])
            self._wind_down(work.cell)
            return
        for dependant in map(self._works.pop, self._waiting.failed(work.cell)):
            self._emit(CellEnded(dependant.cell, dependant.state.fingerprint))
            self._pipeline.withdraw(dependant)
            if self._scope.revision and work.state.reason:
                self._ledger.note(dependant)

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
        if not self._cleans or not self._passed(cell) or not self._has_folder(cell):
            return False
        self._cleaning.add(cell)
        self._pipeline.clean(self._work(cell), partial(self._done_using, cell))
        return True

    def _done_using(self, cell: Cell) -> None:
        if cell in self._users:
            self._users.remove(cell)
            for group in cell.needs:
                self._users_left[group] -= 1
                for member in () if self._users_left[group] else group.cells:
                    self._clean_if_unused(member)
