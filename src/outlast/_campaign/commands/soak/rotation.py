"""Whose turn it is in `soak`. The scheduler deals out turns, under the same limits as it does commands.

The cell that has gone longest without a turn is next, so cells go round in order, and one that is still busy
or whose partition is full holds nobody up.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from outlast._campaign.config.cells import Cell
from outlast._ledger.campaign.rows import Place
from outlast._scheduler import model
from outlast._scheduler.scheduler import Scheduler
from outlast._system import debug_log


@dataclass
class Rotation:
    _cells: Sequence[Cell]
    _resume_at: Place | None
    _pools: Mapping[str, model.Pool]
    # Gets each cell whose turn has come, and a number that grows with each.
    _begin: Callable[[Cell, int], None]
    _turns_left: int | None
    _rounds: int | None
    _taken: Mapping[str, int]  # by cell id: turns from before the cells were listed anew

    def __post_init__(self) -> None:
        cells = self._cells
        self._positions = {cell: position for position, cell in enumerate(cells)}
        self._turns = Counter({cell: self._taken.get(cell.id, 0) for cell in cells})
        self._clock = count()
        first = _resume(cells, self._resume_at)
        self._ranks = OrderedDict((cell, next(self._clock)) for cell in (*cells[first:], *cells[:first]))
        log = debug_log.logger("turns")
        self._scheduler: Scheduler[Cell] = Scheduler(self._pools, log=log.debug if log else None)
        self._leases: dict[Cell, model.Lease[Cell]] = {}
        self.closed = False

    def place(self, rotation: int) -> Place:
        waiting = next((cell for cell in self._ranks if cell not in self._leases), next(iter(self._ranks)))
        position = self._positions[waiting]
        return Place(rotation, self._cells[position - 1].id, waiting.id, position)

    def has_turns_left(self, cell: Cell) -> bool:
        return not self.closed and (self._rounds is None or self._turns[cell] < self._rounds)

    def offer(self, cells: Iterable[Cell]) -> None:
        """These are ready for a turn."""
        self._handle(model.Added([self._unit(cell) for cell in cells if self.has_turns_left(cell)]))

    def occupy(self, cell: Cell) -> None:
        """The cell is in a turn that a dead runner began."""
        self._ranks.move_to_end(cell)
        self._ranks[cell] = next(self._clock)
        for command in self._scheduler.handle(model.Adopted(self._unit(cell))):
            if isinstance(command, model.Start):
                self._leases[cell] = command.lease

    def vacate(self, cell: Cell, *, again: bool) -> None:
        lease = self._leases.pop(cell)
        self._handle(model.Finished(lease.units[0], model.Outcome.PASSED))
        self.offer([cell] * again)
        self._handle(model.Released(lease))

    def _unit(self, cell: Cell) -> model.Unit[Cell]:
        pool = cell.main_partition
        exclusive = cell.spec.exclusive and not self._pools[pool].machine
        return model.Unit(cell, self._ranks[cell], pool, cell.spec.uses, exclusive)

    def _handle(self, event: model.Event[Cell]) -> None:
        for command in () if self.closed else self._scheduler.handle(event):
            if isinstance(command, model.Start) and not self.closed:
                cell = command.lease.units[0].payload
                self._leases[cell] = command.lease
                self._turns[cell] += 1
                self._ranks.move_to_end(cell)
                self._ranks[cell] = next(self._clock)
                if self._turns_left is not None:
                    self._turns_left -= 1
                    self.closed = not self._turns_left
                self._begin(cell, self._ranks[cell])


def _resume(cells: Sequence[Cell], place: Place | None) -> int:
    if place is None or not cells:
        return 0
    positions = {cell.id: position for position, cell in enumerate(cells)}
    if place.last in positions:
        return (positions[place.last] + 1) % len(cells)
    return positions.get(place.next, max(place.position - 1, 0) % len(cells))
