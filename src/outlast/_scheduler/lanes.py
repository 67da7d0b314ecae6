"""Ready units, queued by what they ask for, so that admission looks at one unit of each kind."""

import bisect
import contextlib
import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Generic

from outlast._scheduler.model import T, Unit

# Lanes of one pool. Where each unit asks for something else, admission must not look at them all.
_LOOK_AHEAD = 100


def blocks(units: Iterable[Unit[T]]) -> Iterator[list[Unit[T]]]:
    """Splits units into blocks: the neighbours of one group together, and every other unit alone."""
    block: list[Unit[T]] = []
    for unit in units:
        if block and (unit.group is None or unit.group != block[0].group):
            yield block
            block = []
        block.append(unit)
    if block:
        yield block


class Lane(Generic[T]):
    """Units that ask the same of one pool, lowest rank first."""

    def __init__(self, pool: str, share: Mapping[str, float], exclusive: bool, processes: int = 0) -> None:
        self.pool = pool
        self.share = share
        self.exclusive = exclusive
        self.processes = processes
        self.cost = 0.0
        self._heap: list[tuple[int, int, Unit[T]]] = []
        self._arrivals = count()
        # The units of each that are here, and their cost.
        self._groups: dict[Hashable, tuple[int, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._heap)

    def __iter__(self) -> Iterator[Unit[T]]:
        return (unit for _, _, unit in self._heap)

    @property
    def head(self) -> Unit[T]:
        return self._heap[0][2]

    def push(self, unit: Unit[T]) -> None:
        self.cost += unit.cost
        if unit.group is not None:
            self._count(unit, 1)
        heapq.heappush(self._heap, (unit.rank, next(self._arrivals), unit))

    def pop(self) -> Unit[T]:
        unit = heapq.heappop(self._heap)[2]
        self.cost -= unit.cost
        if unit.group is not None:
            self._count(unit, -1)
        return unit

    def _count(self, unit: Unit[T], change: int) -> None:
        size, cost = self._groups.pop(unit.group, (0, 0.0))
        if size + change:
            self._groups[unit.group] = (size + change, cost + change * unit.cost)

    def pop_neighbours(self, cost: float, most: int) -> list[Unit[T]]:
        """Takes the head and the units right behind it, up to `cost` and `most`, but never part of a group."""
        units = [self.pop()]
        spent = units[0].cost
        while self._heap and (unit := self.head).rank == units[-1].rank + 1:
            if unit.group is None or unit.group != units[-1].group:
                # A large group behind other units would be handed back and forth with each of them.
                size, more = (1, unit.cost) if unit.group is None else self._groups[unit.group]
                if len(units) + size > most or spent + more > cost or unit.breaker:
                    break
            units.append(self.pop())
            spent += unit.cost
        return units


class Lanes(Generic[T]):
    def __init__(self) -> None:
        self._lanes: dict[Hashable, Lane[T]] = {}
        self._waiting: dict[str, list[Lane[T]]] = defaultdict(list)  # by pool: those with units, in order

    def __bool__(self) -> bool:
        return any(self._waiting.values())

    def push(self, unit: Unit[T], share: Mapping[str, float], exclusive: bool) -> None:
        key = (unit.pool, exclusive, unit.processes, frozenset(share.items()))
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = Lane(unit.pool, share, exclusive, unit.processes)
        if lane and unit.rank >= lane.head.rank:
            lane.push(unit)
        else:
            with self.changing(lane):
                lane.push(unit)

    @contextlib.contextmanager
    def changing(self, lane: Lane[T]) -> Iterator[None]:
        """Keeps the lanes in order while the block gives this lane another head."""
        waiting = self._waiting[lane.pool]
        if lane:
            del waiting[waiting.index(lane, bisect.bisect_left(waiting, lane.head.rank, key=_head_rank))]
        yield
        if lane:
            bisect.insort(waiting, lane, key=_head_rank)

    def units_of(self, pool: str) -> Iterator[Unit[T]]:
        return (unit for lane in self._waiting[pool] for unit in lane)

    def pop_all(self) -> list[Unit[T]]:
        units = []
        for lane in self._lanes.values():
            with self.changing(lane):
                while lane:
                    units.append(lane.pop())
        return sorted(units, key=lambda unit: unit.rank)

    def in_order(self) -> list[Lane[T]]:
        nearest = (lane for lanes in self._waiting.values() for lane in lanes[:_LOOK_AHEAD])
        return sorted(nearest, key=_head_rank)


def _head_rank(lane: Lane[Any]) -> int:
    return lane.head.rank
