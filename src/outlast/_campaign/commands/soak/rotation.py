"""Whose turn it is in `soak`. The scheduler deals out turns, under the same limits as it does commands.

The cell that has gone longest without a turn is next, so cells go round in order, and one that is still busy
or whose partition is full holds nobody up.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count

from outlast._campaign.config.cells import Cell
from outlast._campaign.engine.engine import Engine
from outlast._ledger.campaign.rows import Place
from outlast._scheduler import model
from outlast._scheduler.scheduler import Scheduler
from outlast._system import debug_log
from outlast._system.quantities import format_duration

AT_ONCE = 10.0  # seconds; only a turn that ends sooner may be followed by a pause
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_LONGEST_IDLE_PAUSE = 600.0


class Rotation:
    def __init__(
        self,
        engine: Engine,
        number: int,  # of its place in the ledger
        cells: Sequence[Cell],
        *,
        begin: Callable[[Cell, int], None],  # gets each cell whose turn has come, and a rising rank
        turns_left: int | None,
        rounds: int | None,
        taken: Mapping[str, int],  # by cell id: turns from before the cells were listed anew
    ) -> None:
        self._number, self._cells, self._pools = number, cells, engine.pipeline.pools
        self._begin, self._turns_left, self._rounds = begin, turns_left, rounds
        self._positions = {cell: position for position, cell in enumerate(cells)}
        self._turns = Counter({cell: taken.get(cell.id, 0) for cell in cells})
        self._clock = count()
        first = _resume(cells, engine.ledger.place(number))
        self._ranks = OrderedDict((cell, next(self._clock)) for cell in (*cells[first:], *cells[:first]))
        self._scheduler: Scheduler[Cell] = Scheduler(self._pools, log=debug_log.logger("turns"))
        self._leases: dict[Cell, model.Lease[Cell]] = {}
        self._lent: set[Cell] = set()
        engine.pipeline.on_stuck = lambda work: self.lend(work.cell)
        self.closed = asyncio.Event()  # set once no further turn may begin

    def place(self) -> Place:
        waiting = next((cell for cell in self._ranks if cell not in self._leases), next(iter(self._ranks)))
        position = self._positions[waiting]
        return Place(self._number, self._cells[position - 1].id, waiting.id, position)

    def has_turns_left(self, cell: Cell) -> bool:
        return not self.closed.is_set() and (self._rounds is None or self._turns[cell] < self._rounds)

    def offer(self, cells: Iterable[Cell]) -> None:
        """Queue these cells for a turn."""
        self._handle(model.Added([self._unit(cell) for cell in cells if self.has_turns_left(cell)]))

    def occupy(self, cell: Cell) -> None:
        """Give a slot to a cell whose turn a dead runner began."""
        self._ranks.move_to_end(cell)
        self._ranks[cell] = next(self._clock)
        for command in self._scheduler.handle(model.Adopted(self._unit(cell))):
            if isinstance(command, model.Start):
                self._leases[cell] = command.lease

    def vacate(self, cell: Cell, *, again: bool) -> None:
        lease, was_lent = self._leases.pop(cell), cell in self._lent
        self._lent.discard(cell)
        self._handle(model.Finished(lease.units[0], model.Outcome.PASSED))
        if again:
            self.offer([cell])
        if not was_lent:
            self._handle(model.Released(lease))

    def lend(self, cell: Cell) -> None:
        """Lets another turn begin in the slot of one that cannot get on. The pipeline still keeps to the limits."""
        if cell in self._leases and cell not in self._lent:
            self._lent.add(cell)
            self._handle(model.Released(self._leases[cell]))

    def _unit(self, cell: Cell) -> model.Unit[Cell]:
        pool = cell.main_partition
        exclusive = cell.spec.exclusive and not self._pools[pool].machine
        return model.Unit(cell, self._ranks[cell], pool, cell.spec.uses, exclusive)

    def _handle(self, event: model.Event[Cell]) -> None:
        if self.closed.is_set():
            return
        for command in self._scheduler.handle(event):
            if isinstance(command, model.Start) and not self.closed.is_set():
                cell = command.lease.units[0].payload
                self._leases[cell] = command.lease
                self._turns[cell] += 1
                self._ranks.move_to_end(cell)
                self._ranks[cell] = next(self._clock)
                if self._turns_left is not None:
                    self._turns_left -= 1
                    if not self._turns_left:
                        self.closed.set()
                self._begin(cell, self._ranks[cell])


class Backoff:
    """How long a cell rests after its turn, so that a campaign in which everything fails at once does not spin."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._quick_failures: Counter[Cell] = Counter()  # since the last pass of any cell
        self._idle_turns: Counter[Cell] = Counter()

    def passed(self) -> None:
        self._quick_failures.clear()

    def idled(self, cell: Cell) -> float:
        """Returns the pause after a turn that could not run the cell, or in which it failed as expected."""
        self._idle_turns[cell] += 1
        return float(min(_FIRST_PAUSE / 4 * 2 ** min(self._idle_turns[cell], 30), _LONGEST_IDLE_PAUSE))

    def failed(self, cell: Cell, cells: int) -> float:
        """Returns the pause after a turn that failed, in a rotation of so many cells."""
        self._quick_failures[cell] += 1
        if (streak := self._quick_failures[cell]) < 2:
            return 0
        pause: float = min(_FIRST_PAUSE * 2 ** min(streak - 2, 30), max(_LONGEST_PAUSE, cells))
        if cell is next(iter(self._quick_failures)) and pause >= 1:
            self._warn(f"cells keep failing at once, so each waits {format_duration(pause)} for its turn")
        return pause


def _resume(cells: Sequence[Cell], place: Place | None) -> int:
    if place is None or not cells:
        return 0
    positions = {cell.id: position for position, cell in enumerate(cells)}
    if place.last in positions:
        return (positions[place.last] + 1) % len(cells)
    return positions.get(place.next, max(place.position - 1, 0) % len(cells))
