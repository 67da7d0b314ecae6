"""Cells that take turns, so that a machine which drifts treats them alike."""

import random
from collections.abc import Iterable

from outlast._campaign.engine.work import Work
from outlast._system.grouping import grouped_by


class Interleaving:
    """Cells that take turns: none makes its next run until all are built, and done with the one before."""

    def __init__(self, works: Iterable[Work]) -> None:
        self._members = set(works)
        self._ready: list[Work] = []

    def arrive(self, work: Work) -> list[Work]:
        """Note that a work is ready for its next run. Returns the works that may run now."""
        self._ready.append(work)
        return self._release()

    def leave(self, work: Work) -> list[Work]:
        self._members.discard(work)
        return self._release()

    def _release(self) -> list[Work]:
        if not self._ready or len(self._ready) < len(self._members):
            return []
        works = sorted(self._ready, key=lambda work: (work.cell.index, work.scope.revision))
        self._ready = []
        ranks = sorted(work.rank for work in works)
        random.Random(f"{works[0].cell.id} {works[0].warmed} {works[0].passes}").shuffle(works)
        for work, rank in zip(works, ranks, strict=True):
            work.rank = rank
        return works


def interleavings(works: Iterable[Work]) -> dict[Work, Interleaving]:
    """The cells of a job that says `interleave` take turns, and so does any cell with itself at other commits."""
    with_runs = (work for work in works if work.cell.spec.run)
    groups = grouped_by(with_runs, lambda it: it.cell.job if it.cell.spec.interleave else it.cell.id)
    found: dict[Work, Interleaving] = {}
    for group in groups.values():
        if len(group) > 1:
            found |= dict.fromkeys(group, Interleaving(group))
    return found
