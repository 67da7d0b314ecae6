"""A cell's results by commit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

from outlast._campaign.config.cells import Cell
from outlast._ledger.campaign.rows import Attempt, CellState, commits_of


class Streak(NamedTuple):
    """A cell's consecutive results at one revision."""

    revision: str
    last: Attempt
    passes: int
    failures: int


def results(cell: Cell, attempts: Iterable[Attempt]) -> Iterator[Attempt]:
    """The attempts that passed or failed the cell, bisections aside."""
    for attempt in attempts:
        passed = attempt.outcome == "passed" and attempt.stage == cell.main_stage
        if attempt.counts and (passed or attempt.final):
            yield attempt


def streaks(cell: Cell, newest_first: Iterable[Attempt]) -> Iterator[Streak]:
    for revision, group in groupby(results(cell, newest_first), key=lambda attempt: attempt.revision):
        last = next(group)
        failed = Counter(attempt.final for attempt in chain([last], group))
        yield Streak(revision, last, failed[False], failed[True])


def moved_companions(before: str, after: str) -> list[tuple[str, str, str]]:
    """Each companion whose commit differs between two revisions, with its old commit and its new one."""
    old, new = commits_of(before), commits_of(after)
    return [(name, old[name], new[name]) for name in new if name and name in old and old[name] != new[name]]


def is_conclusive(cell: Cell, result: Attempt | CellState) -> bool:
    """A lost attempt, or the build of a cell that has a run, does not say whether a commit is good."""
    return result.outcome != "lost" and result.stage == cell.main_stage


def last_regression(cell: Cell, newest_first: Iterable[Attempt]) -> tuple[str, str] | None:
    """The last revision at which the cell only passed, and the next at which it failed."""
    bad = None
    for streak in streaks(cell, (each for each in newest_first if is_conclusive(cell, each))):
        if streak.failures:
            bad = streak.revision
        elif bad and streak.revision:
            return streak.revision, bad
    return None
