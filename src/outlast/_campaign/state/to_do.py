"""What a sweep has to do: whatever the ledger lacks, unless the cell or something it needs is spent."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.needs import blockers, pick
from outlast._campaign.state.cell_state import State, has_passed, is_spent, is_usable
from outlast._ledger.campaign.rows import CellState
from outlast._system.errors import Exit


class ToDo(NamedTuple):
    cells: list[Cell]  # each after its needs
    done: int
    spent: int
    blocked: int  # by a spent cell

    @property
    def exit(self) -> Exit:
        return Exit.TRY_AGAIN if self.cells else Exit.FAILED if self.spent or self.blocked else Exit.PASSED

    def __str__(self) -> str:
        total = len(self.cells) + self.done + self.spent + self.blocked
        blocked = f", {self.blocked} blocked by those" if self.blocked else ""
        cells = "1 cell" if total == 1 else f"{total} cells"
        return f"{cells}: {self.done} done, {self.spent} spent{blocked}, {len(self.cells)} to do"


def what_to_do(
    campaign: Campaign,
    selected: Sequence[Cell],
    states: Mapping[Cell, CellState],
    set_aside: Collection[Cell] = (),
) -> ToDo:
    """Sort out `selected`, which has each cell after its needs. A passed cell is to do if its lost folder is wanted.

    Cells that are `set_aside` for this sweep count as spent.
    """

    def spent(cell: Cell) -> bool:
        return is_spent(cell, states[cell]) or cell in set_aside

    def serves(cell: Cell) -> bool:
        return is_usable(campaign, cell, states[cell])

    hopeless = blockers(selected, spent, serves)
    left_out: Counter[State] = Counter()

    def is_to_do(cell: Cell, needed: bool) -> bool:
        if has_passed(cell, states[cell]) and (not needed or serves(cell)):
            left_out[State.PASSED] += not cell.is_lister
        elif spent(cell):
            left_out[State.SPENT] += 1
        elif cell in hopeless:
            left_out[State.BLOCKED] += 1
        else:
            return True
        return False

    to_do = pick(selected, is_to_do)
    return ToDo(to_do, left_out[State.PASSED], left_out[State.SPENT], left_out[State.BLOCKED])
