"""Which commits may have made a cell fail, or moved one of its metrics, by that cell's own runs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outlast._analysis.intervals import FEWEST, median
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.state.commits import Commits
from outlast._campaign.state.history import by_metric, moved_companions, on_usual_rung
from outlast._campaign.state.loading import Loader
from outlast._campaign.state.steps import Move
from outlast._ledger.campaign.rows import Attempt, Bisection, commit_of
from outlast._system.grouping import grouped_by

_AGREEING = 0.8  # of the runs at a commit, for it to count as before a step or after it


@dataclass(eq=False)
class Symptom:
    """One cell began to fail, or one of its metrics moved."""

    cell: Cell
    before: str | None  # the last revision without it; None if the cell never passed
    since: str  # the first with it; revisions are empty without a source
    attempt: int  # the first with it
    move: Move | None = None  # None for a failure
    reason: str = ""  # of a failure
    stands: bool = True  # the cell has not recovered, or the metric has not moved back
    when: str = ""  # the sweep, round or time, for where no commit can be named
    edited: bool = False  # the job's definition or inputs changed along with the revision

    @property
    def is_worse(self) -> bool:
        return self.move is None or self.move.is_worse(self.cell.spec)

    @property
    def ends(self) -> tuple[str, str]:
        """The source's commits in `before` and `since`. One that is not known is empty."""
        return commit_of(self.before or "") or "", commit_of(self.since) or ""

    @property
    def is_trouble(self) -> bool:
        """Whether it is surely for the worse, and still so."""
        return self.stands and self.is_worse and (self.move is None or self.move.sure)


class Suspects(NamedTuple):
    """What may have caused a symptom. With neither commits nor companions, nothing can be named."""

    commits: frozenset[str] = frozenset()
    companions: tuple[tuple[str, str, str], ...] = ()  # each name, with its old commit and its new one
    bisected: bool = False
    edited: bool = False  # so the job itself is one too


def trials_of(loader: Loader, fingerprints: Fingerprints, cell: Cell) -> list[Attempt]:
    """The runs that bisections have made of a cell with today's commands."""
    runs = (each for each in loader.ledger.latest_attempts(cell.id) if each.trial and each.is_sample)
    return [loader.readings.today(cell, each) for each in runs if fingerprints.is_current(cell, each)]


class Blame:
    def __init__(
        self, commits: Commits, bisections: Iterable[Bisection], trials: Callable[[Cell], Sequence[Attempt]]
    ) -> None:
        """`trials` gives what `trials_of` does."""
        self.commits, self._trials = commits, functools.cache(trials)
        self._bisections = grouped_by(bisections, lambda row: row.cell)

    def suspects(self, symptom: Symptom) -> Suspects:
        good, bad = symptom.ends
        if not bad:
            return Suspects()
        added = frozenset(each.hash for each in self.commits.added(good, bad)) if good else frozenset()
        if answer := self._answer(symptom, added):
            return Suspects(answer, bisected=True)
        companions = tuple(moved_companions(symptom.before or "", symptom.since))
        if good and symptom.cell.id in self._bisections and (left := self._by_samples(symptom, good, added)):
            return Suspects(left, bisected=True)
        # Without the clone, a companion is not all that may have moved.
        return Suspects(added, companions, edited=symptom.edited) if added or good == bad else Suspects()

    def _answer(self, symptom: Symptom, added: frozenset[str]) -> frozenset[str]:
        """The commits to which a bisection traced this very trouble, whatever ends it was given."""
        metric, (good, bad) = symptom.move and symptom.move.metric, symptom.ends
        for row in reversed(self._bisections.get(symptom.cell.id, ())):
            if row.outcome not in ("found", "range") or row.metric != metric:
                continue
            candidates = frozenset(row.candidates.split())
            # The last pass may have been luck, so a failure can be older than that. A step cannot.
            if row.bad == symptom.since and (not metric or row.good == good):
                return candidates
            if candidates & added:
                return candidates & added
            if symptom.before is None and all(self.commits.leads_to(each, bad) for each in candidates):
                return candidates
        return frozenset()

    def _by_samples(self, symptom: Symptom, good: str, added: frozenset[str]) -> frozenset[str]:
        """The commits that are left by what any bisection has measured of this metric. Empty if that says nothing."""
        if (move := symptom.move) is None or not move.old:
            return frozenset()
        measured = (each for each in self._trials(symptom.cell) if move.metric in each.values)
        runs = on_usual_rung(
            [each for each in measured if not moved_companions(each.revision, symptom.since)]
        )
        samples = by_metric({commit_of(run.revision) or "": run.values[move.metric]} for run in runs)
        # A bisection runs the good end in turns with the others, so its level there allows for drift.
        has_baseline = len(samples.get(good, ())) >= FEWEST
        level = median(samples[good]) if has_baseline else move.old
        halfway = level + (move.new - move.old) / 2 * abs(level / move.old)
        before, after = [], []
        for commit, values in samples.items():
            if commit in added and len(values) >= FEWEST:
                moved = sum((value > halfway) == (move.new > move.old) for value in values)
                if moved >= _AGREEING * len(values):
                    after.append(commit)
                elif len(values) - moved >= _AGREEING * len(values):
                    before.append(commit)
        if not after or not (before or has_baseline):
            return frozenset()
        left = set(added)
        for commit in after:
            left &= {each.hash for each in self.commits.added(good, commit)}
        for commit in before:
            left -= {each.hash for each in self.commits.added(good, commit)}
        return frozenset(left)
