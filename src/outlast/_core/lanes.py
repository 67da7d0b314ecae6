"""Ready units, queued by what they ask for, so that admission looks at one unit of each kind."""

import heapq
from collections.abc import Hashable, Mapping
from itertools import count
from typing import Generic

from outlast._core.model import T, Unit


class Lane(Generic[T]):
    """Units that ask the same of one pool, lowest rank first."""

    def __init__(self, pool: str, share: Mapping[str, float], exclusive: bool) -> None:
        self.pool = pool
        self.share = share
        self.exclusive = exclusive
        self.cost = 0.0
        self._heap: list[tuple[int, int, Unit[T]]] = []
        self._arrivals = count()

    def __bool__(self) -> bool:
        return bool(self._heap)

    @property
    def head(self) -> Unit[T]:
        return self._heap[0][2]

    def push(self, unit: Unit[T]) -> None:
        self.cost += unit.cost
        heapq.heappush(self._heap, (unit.rank, next(self._arrivals), unit))

    def pop(self) -> Unit[T]:
        unit = heapq.heappop(self._heap)[2]
        self.cost -= unit.cost
        return unit

    def pop_neighbours(self, cost: float, most: int) -> list[Unit[T]]:
        """The head and the units that follow it directly, up to `cost` and `most`, and to its group's end."""
        units = [self.pop()]
        spent = units[0].cost
        while self._heap and (unit := self.head).rank == units[-1].rank + 1:
            same_group = unit.group is not None and unit.group == units[-1].group
            if not same_group and (len(units) >= most or spent + unit.cost > cost or unit.breaker):
                break
            units.append(self.pop())
            spent += unit.cost
        return units


class Lanes(Generic[T]):
    def __init__(self) -> None:
        self._lanes: dict[Hashable, Lane[T]] = {}

    def __bool__(self) -> bool:
        return any(self._lanes.values())

    def push(self, unit: Unit[T], share: Mapping[str, float], exclusive: bool) -> None:
        key = (unit.pool, exclusive, frozenset(share.items()))
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = Lane(unit.pool, share, exclusive)
        lane.push(unit)

    def in_order(self) -> list[Lane[T]]:
        return sorted(filter(None, self._lanes.values()), key=lambda lane: lane.head.rank)
