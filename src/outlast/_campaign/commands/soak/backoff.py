"""How long a cell rests after its turn, so that a campaign in which everything fails at once does not spin."""

from collections import Counter

from outlast._campaign.config.cells import Cell
from outlast._campaign.events import Emit, Warned
from outlast._system.quantities import format_duration

_AT_ONCE = 10.0  # seconds; a turn that fails sooner has failed at once
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0


class Backoff:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._quick_failures: Counter[Cell] = Counter()  # since the last pass of any cell

    def passed(self) -> None:
        self._quick_failures.clear()

    def failed(self, cell: Cell, seconds: float, cells: int) -> float:
        """Returns the pause, after a turn of that length in a rotation of so many cells."""
        if seconds > _AT_ONCE:
            return 0
        self._quick_failures[cell] += 1
        if (streak := self._quick_failures[cell]) < 2:
            return 0
        pause: float = min(_FIRST_PAUSE * 2 ** min(streak - 2, 30), max(_LONGEST_PAUSE, cells))
        if cell is next(iter(self._quick_failures)) and pause >= 1:
            wait = format_duration(pause)
            self._emit(Warned(f"cells keep failing at once, so each waits {wait} for its turn"))
        return pause
