"""The one place that follows needs from cell to cell. All of it goes by `Group`, and so takes linear time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from outlast._campaign.config.cells import Cell, Group


def needed_by(cell: Cell) -> list[Cell]:
    """Each once, though a job may be needed twice, with different `where`s."""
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


class Waiting:
    """Holds cells back until those of their needs that are `to_do` have passed."""

    def __init__(self, to_do: Iterable[Cell], groups_of: dict[Cell, list[Group]]) -> None:
        self._groups_of = groups_of
        self._members_left = Counter(group for cell in to_do for group in groups_of.get(cell, ()))
        self._waiters: dict[Group, list[Cell]] = defaultdict(list)
        self._groups_left: Counter[Cell] = Counter()

    def hold(self, cell: Cell) -> bool:
        """Returns whether it has to wait."""
        for group in cell.needs:
            if self._members_left[group]:
                self._waiters[group].append(cell)
                self._groups_left[cell] += 1
        return cell in self._groups_left

    def passed(self, cell: Cell) -> Iterator[Cell]:
        """Yields the cells that are now ready."""
        for group in self._groups_of.get(cell, ()):
            self._members_left[group] -= 1
            for waiter in () if self._members_left[group] else self._waiters.pop(group, ()):
                if (left := self._groups_left.pop(waiter, 0)) > 1:
                    self._groups_left[waiter] = left - 1
                elif left:
                    yield waiter

    def failed(self, cell: Cell) -> list[Cell]:
        """Returns the cells that now never will be."""
        fallen = [cell]
        for each in fallen:  # it grows meanwhile: a chain may be too deep for recursion
            for group in self._groups_of.get(each, ()):
                fallen += [other for other in self._waiters.pop(group, ()) if self._groups_left.pop(other, 0)]
        return fallen[1:]
