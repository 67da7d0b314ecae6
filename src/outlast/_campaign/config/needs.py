"""Questions about the graph of needs. All of them go by `Group`, and so take linear time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from outlast._campaign.config.cells import Cell, Group


def needed_by(cell: Cell) -> list[Cell]:
    """The cells that this one needs, each once, though a job may be needed twice with different `where`s."""
    return list(dict.fromkeys(each for group in cell.needs for each in group.cells))


def pick(needs_first: Sequence[Cell], take: Callable[[Cell, bool], bool]) -> list[Cell]:
    """The cells that `take` accepts, each after its needs. It is told whether an accepted cell needs this one."""
    taken: list[Cell] = []
    needed: set[Cell] = set()
    seen: set[Group] = set()
    for cell in reversed(needs_first):
        if take(cell, cell in needed):
            taken.append(cell)
            for group in cell.needs:
                if group not in seen:
                    seen.add(group)
                    needed.update(group.cells)
    return taken[::-1]


def blockers(
    needs_first: Iterable[Cell], stops: Callable[[Cell], bool], serves: Callable[[Cell], bool]
) -> dict[Cell, Cell]:
    """For each cell, a cell among its needs, or theirs, that `stops` it. One that `serves` needs no more."""
    found: dict[Cell, Cell] = {}
    by_group: dict[Group, Cell | None] = {}

    def in_group(cells: Sequence[Cell]) -> Cell | None:
        for cell in cells:
            if stops(cell):
                return cell
            if cell in found and not serves(cell):
                return found[cell]
        return None

    for cell in needs_first:
        for group in cell.needs:
            if group not in by_group:
                by_group[group] = in_group(group.cells)
            if (blocker := by_group[group]) is not None:
                found[cell] = blocker
                break
    return found


def memberships(cells: Iterable[Cell]) -> dict[Cell, list[Group]]:
    """For each cell that some of these need, the groups through which they do."""
    found: dict[Cell, list[Group]] = defaultdict(list)
    for group in dict.fromkeys(group for cell in cells for group in cell.needs):
        for member in group.cells:
            found[member].append(group)
    return found
