"""Which commits may have made a cell fail, or moved one of its metrics, by that cell's own runs.

A cell's results before and after a commit are taken at different times, so the machine may have changed as well, or the
cell may be flaky. Only a bisection runs both sides at one time, and so only it convicts a commit or clears one.
"""

import bisect
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from outlast._analysis.intervals import FEWEST, RISK, estimate, median
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.state.commits import Commits
from outlast._campaign.state.history import by_metric, is_bad, moved_companions, on_usual_rung
from outlast._campaign.state.loading import Loader
from outlast._campaign.state.steps import Move
from outlast._campaign.state.symptoms import Symptom
from outlast._ledger.campaign.rows import Attempt, Bisection, Fault, commit_of
from outlast._system.grouping import grouped_by

_AGREEING = 0.8  # of the runs at a commit, for it to count as before a step or after it

Samples = Mapping[str, Sequence[float]]  # of one metric in one bisection, by commit


class Suspects(NamedTuple):
    """What may have caused a symptom. With neither commits nor companions, nothing can be named."""

    commits: frozenset[str] = frozenset()
    companions: tuple[tuple[str, str, str], ...] = ()  # each name, with its old commit and its new one
    edited: bool = False  # so the job itself is one too
    bisected: bool = False  # so it is one of the commits
    cleared: bool = False  # a bisection has shown that it is none of them
    move: Move | None = None  # what a bisection has measured the commits to do

    @property
    def is_of_commits_alone(self) -> bool:
        """Whether the commits are in doubt, and nothing else that the ledger knows of has changed with them."""
        return not (self.companions or self.edited or self.cleared)


def trials_of(loader: Loader, fingerprints: Fingerprints, cell: Cell) -> list[Attempt]:
    """The results that bisections have had of a cell with today's commands."""
    runs = (each for each in loader.ledger.latest_attempts(cell.id) if each.is_trial_result)
    return [loader.readings.today(cell, each) for each in runs if fingerprints.is_current(cell, each)]


def measured_by(row: Bisection) -> Move | None:
    """What the commit that a bisection has found did to its metric, against its parent."""
    if row.metric is None or row.old is None or row.new is None:
        return None
    return Move(row.metric, row.old, row.new)


def is_about(row: Bisection, symptom: Symptom) -> bool:
    """Whether a bisection has traced this kind of symptom: a failure, or a step of this metric in this direction."""
    if row.outcome not in ("found", "range") or row.metric != (symptom.move and symptom.move.metric):
        return False
    measured = measured_by(row)
    return not (measured and symptom.move) or measured.rises == symptom.move.rises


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
        added = self._added(good, bad) if good else frozenset()
        if found := self._answer(symptom, added):
            return found
        companions = tuple(moved_companions(symptom.before or "", symptom.since))
        if not added:
            # Without the clone, a companion is not all that may have moved.
            return Suspects(added, companions, symptom.edited) if good == bad else Suspects()
        bisections = self._runs_of_each_bisection(symptom)
        if symptom.move is None:
            cleared = any(_fails_before(symptom, runs) for runs in bisections)
        else:
            samples = [_samples(symptom.move.metric, runs) for runs in bisections]
            if found := self._by_samples(symptom, added, samples):
                return found
            cleared = any(_shows_no_step(symptom, each) for each in samples)
        return Suspects(added, companions, symptom.edited, cleared=cleared)

    def _added(self, old: str, new: str) -> frozenset[str]:
        return frozenset(each.hash for each in self.commits.added(old, new))

    def _answer(self, symptom: Symptom, added: frozenset[str]) -> Suspects | None:
        """The commits to which a bisection traced this very trouble, whatever ends it was given."""
        good, bad = symptom.ends
        for row in reversed(self._bisections.get(symptom.cell.id, ())):
            if not is_about(row, symptom):
                continue
            candidates = frozenset(row.candidates.split())
            found = Suspects(candidates, bisected=True, move=measured_by(row))
            # The last pass may have been luck, so a failure can be older than that. A step cannot.
            if row.bad == symptom.since and (not row.metric or row.good == good):
                return found
            if candidates & added:
                return found._replace(commits=candidates & added)
            if symptom.before is None and all(self.commits.leads_to(each, bad) for each in candidates):
                return found
        return None

    def _runs_of_each_bisection(self, symptom: Symptom) -> list[list[Attempt]]:
        """The cell's runs with the symptom's companions. Bisections are kept apart, since days may lie between them."""
        starts = sorted(row.started for row in self._bisections.get(symptom.cell.id, ()))
        if not starts:
            return []
        runs = (it for it in self._trials(symptom.cell) if not moved_companions(it.revision, symptom.since))
        return list(grouped_by(runs, lambda run: (run.sweep, bisect.bisect(starts, run.started))).values())

    def _by_samples(
        self, symptom: Symptom, added: frozenset[str], bisections: Iterable[Samples]
    ) -> Suspects | None:
        """The commits that are left by what any bisection has measured of this metric, if that says anything."""
        assert symptom.move
        good, left, measured = symptom.ends[0], added, None
        for samples in bisections:
            before, after = _sides(symptom, added, samples)
            old, new = ([value for each in side for value in samples[each]] for side in (before, after))
            if not old or not new or not estimate(old, new, RISK).differs:
                continue
            measured = Move(symptom.move.metric, median(old), median(new))
            for commit in after:
                left &= self._added(good, commit)
            for commit in before:
                left -= self._added(good, commit)
        return Suspects(left, bisected=True, move=measured) if measured and left else None


def _samples(metric: str, runs: Iterable[Attempt]) -> Samples:
    measured = on_usual_rung([each for each in runs if each.is_sample and metric in each.values])
    samples = by_metric({commit_of(run.revision) or "": run.values[metric]} for run in measured)
    return {commit: values for commit, values in samples.items() if len(values) >= FEWEST}


def _ends_differ(symptom: Symptom, samples: Samples) -> bool:
    """Whether a bisection has found the two ends of a step apart, the same way round and by an amount that matters."""
    assert symptom.move
    (good, bad), metric = symptom.ends, symptom.cell.spec.metric(symptom.move.metric)
    if metric is None or good not in samples or bad not in samples:
        return False
    found = estimate(samples[good], samples[bad], RISK)
    return found.moved(metric.matters) and (found.ratio > 1) == symptom.move.rises


def _halfway(symptom: Symptom, samples: Samples) -> float:
    """The middle of a step, on the machine as it was during a bisection."""
    move, (good, bad) = symptom.move, symptom.ends
    assert move
    if _ends_differ(symptom, samples):  # perhaps by only a part of the step
        return median([median(samples[good]), median(samples[bad])])
    level = median(samples[good]) if good in samples else move.old
    return level + (move.new - move.old) / 2 * (abs(level / move.old) if move.old else 1)


def _sides(symptom: Symptom, added: frozenset[str], samples: Samples) -> tuple[list[str], list[str]]:
    """The commits whose samples put them before a step, and those after it."""
    move, good, halfway = symptom.move, symptom.ends[0], _halfway(symptom, samples)
    assert move
    before, after = [good] if good in samples else [], []
    for commit in added.intersection(samples):
        values = samples[commit]
        moved = sum((value > halfway) == move.rises for value in values)
        if moved >= _AGREEING * len(values):
            after.append(commit)
        elif len(values) - moved >= _AGREEING * len(values):
            before.append(commit)
    return before, after


def _shows_no_step(symptom: Symptom, samples: Samples) -> bool:
    """Whether a bisection has found too little of a step to matter, and surely less than half of it."""
    assert symptom.move
    good, bad = symptom.ends
    if good not in samples or bad not in samples or _ends_differ(symptom, samples):
        return False
    found, halfway = estimate(samples[good], samples[bad], RISK), (1 + symptom.move.ratio) / 2
    return found.high < halfway if symptom.move.rises else found.low > halfway


def _fails_before(symptom: Symptom, runs: Iterable[Attempt]) -> bool:
    """Whether the commit of the last pass has failed too in these runs, and in the same way."""
    own = [
        each for each in runs if commit_of(each.revision) == symptom.ends[0] and each.stage == symptom.stage
    ]
    if symptom.broke_bound:
        return is_bad(symptom.cell, [each for each in own if not each.final or each.fault == Fault.BOUNDS])
    return any(each.final and (each.reason or each.outcome) == symptom.reason for each in own)
