"""What a sweep has to do: whatever the ledger lacks, unless the cell or something it needs is spent."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.config.needs import blockers, memberships, pick
from outlast._campaign.state.cell_state import State, has_passed, is_spent, is_usable
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import CellState
from outlast._system.errors import Exit
from outlast._system.grouping import grouped_by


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


def in_order(cells: Sequence[Cell], states: Mapping[Cell, CellState], ledger: Reader) -> list[Cell]:
    """The order in which a sweep takes these cells, which are given each after its needs.

    Those with the fewest failures go first. Then come those that have gone longest without a result, so that sweeps
    which are cut short reach every cell however often the branch moves on. The file's order settles the rest.
    """
    known = ledger.cells()
    last = {it: ledger.last_sweep(it.id, but=states[it].fingerprint) if it.id in known else 0 for it in cells}
    by_group: dict[Group, int] = {}
    groups_of = memberships(cells)
    for cell in reversed(cells):  # a need is as urgent as its most urgent dependant
        if cell in groups_of:
            last[cell] = min(last[cell], *(by_group[group] for group in groups_of[cell]))
        for group in cell.needs:
            by_group[group] = min(by_group.get(group, last[cell]), last[cell])
    # Listed cells have no order that the user chose, so the longest go first. New ones may be the longest.
    by_job = grouped_by((cell for cell in cells if cell.lister), lambda cell: cell.job)
    places: dict[Cell, int] = {}
    for listed in by_job.values():
        longest = sorted(listed, key=lambda cell: -(ledger.last_seconds(cell.id) or math.inf))
        places |= zip(longest, sorted(cell.index for cell in listed), strict=True)

    def rank(cell: Cell) -> tuple[int, int, int]:
        state = states[cell]  # tries that it has brought from an earlier commit do not put it last
        return state.tries if state.attempt else 0, last[cell], places.get(cell, cell.index)

    return sorted(cells, key=rank)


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
