"""All that one commit did to a campaign, taken together, so that it is told once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from outlast._analysis.intervals import median
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.state import steps
from outlast._campaign.state.blame import Blame, Suspects, Symptom, trials_of
from outlast._campaign.state.commits import Commit, Commits
from outlast._campaign.state.history import followed, results
from outlast._campaign.state.loading import Loader
from outlast._campaign.state.steps import Move
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Change, commit_of
from outlast._system.grouping import grouped_by
from outlast._system.quantities import counted, some_of

_MOST_METRICS = 4  # in one line


@dataclass(eq=False)
class Incident:
    """Symptoms that have the same suspects."""

    commits: list[Commit]  # the newest first
    companions: Sequence[tuple[str, str, str]]
    when: str  # said where there are no suspects
    symptoms: list[Symptom] = field(default_factory=list)
    # Those whose own runs leave further commits in doubt. They are here since others like them are.
    inferred: set[Symptom] = field(default_factory=set)
    bisected: set[Cell] = field(default_factory=set)
    edited: bool = False  # the jobs were changed at the same time

    @property
    def culprit(self) -> Commit | None:
        return self.commits[0] if len(self.commits) == 1 and not (self.companions or self.edited) else None

    @property
    def is_trouble(self) -> bool:
        return any(each.is_trouble for each in self.symptoms)

    @property
    def is_inferred(self) -> bool:
        """Whether no one cell has narrowed it down so far."""
        return self.inferred.issuperset(self.symptoms)

    @property
    def failures(self) -> list[Symptom]:
        return [each for each in self.symptoms if each.move is None]

    @cached_property
    def moves(self) -> list[list[Symptom]]:
        """The steps, in a list for each metric and direction. The worse come first, and then the larger."""
        groups = grouped_by((each for each in self.symptoms if each.move), _kind)
        return sorted(groups.values(), key=lambda own: (not own[0].is_worse, -abs(_ratio(own) - 1)))

    @property
    def cause(self) -> str:
        """Such as `commit 24c53594bf, Copy values`."""
        causes = [f"{name} going from {old[:10]} to {new[:10]}" for name, old, new in self.companions]
        if len(self.commits) > 1:
            newest, oldest = self.commits[0].hash[:10], self.commits[-1].hash[:10]
            causes.insert(0, f"one of {len(self.commits):,} commits, from {oldest} to {newest}")
        elif self.commits:
            (commit,) = self.commits
            causes.insert(0, f"commit {commit.hash[:10]}, {commit.subject:.100}".removesuffix(", "))
        if self.edited:
            causes.append("a change to the job or its inputs")
        return ("probably " if self.is_inferred else "") + (", or ".join(causes) or self.when)

    @property
    def extent(self) -> str:
        """Such as `2 metrics in 6 cells`."""
        parts = []
        if failing := {each.cell for each in self.failures if each.stands}:
            parts.append(counted(len(failing), "cell fails", "cells fail"))
        if recovered := {each.cell for each in self.failures} - failing:
            parts.append(f"{counted(len(recovered), 'cell')} failed for a time")
        if names := {each.move.metric for each in self.symptoms if each.move}:
            cells = {each.cell for each in self.symptoms if each.move}
            parts.append(f"{counted(len(names), 'metric')} in {counted(len(cells), 'cell')}")
        return ", and ".join(parts)

    @property
    def evidence(self) -> str:
        """How the suspects were narrowed down, if they were."""
        cells, inferred = {each.cell for each in self.symptoms}, {each.cell for each in self.inferred}
        if self.is_inferred:
            return (
                "The results leave further commits in doubt, but cells with the same trouble point to this."
            )
        said = []
        if self.bisected == cells:
            said.append("Found by bisection.")
        elif self.bisected:
            said.append(f"Found by bisection in {len(self.bisected):,} of the {len(cells):,} cells.")
        elif self.culprit:  # it may be a flaky cell, or a machine that has become slower
            said.append("No bisection has confirmed it.")
        if inferred:
            said.append(f"For {counted(len(inferred), 'cell')} it is the likeliest of several commits.")
        return " ".join(said)

    def __str__(self) -> str:
        sizes = some_of([size_of(each) for each in self.moves], _MOST_METRICS)
        return f"{self.cause}: {self.extent}" + (f" ({sizes})" if sizes else "")

    def part(self, symptoms: list[Symptom]) -> "Incident":
        """The incident as far as it concerns some of its symptoms."""
        inferred, cells = self.inferred.intersection(symptoms), {each.cell for each in symptoms}
        return replace(self, symptoms=symptoms, inferred=inferred, bisected=self.bisected & cells)


def size_of(symptoms: Sequence[Symptom]) -> str:
    """One figure for like steps in one metric, such as `ops 30% slower`. Of several cells it is the median."""
    assert symptoms[0].move
    return symptoms[0].move.describe(symptoms[0].cell.spec, _ratio(symptoms))


def _ratio(symptoms: Sequence[Symptom]) -> float:
    return median([each.move.ratio for each in symptoms if each.move])


def _kind(symptom: Symptom) -> Hashable:
    """A key that is equal for symptoms that look alike."""
    if (move := symptom.move) is None:
        return symptom.cell.job, symptom.reason
    rungs = (move.old, move.new) if move.metric == symptom.cell.spec.rung_metric else ()
    return symptom.cell.job, move.metric, move.new > move.old, rungs


def group(symptoms: Iterable[Symptom], blame: Blame) -> list[Incident]:
    """Incidents, with troubles first and then the newest. A failure that has no suspect is in none."""
    own = {each: blame.suspects(each) for each in symptoms}
    found: dict[Hashable, Incident] = {}
    for symptom, suspects in _narrowed_by_their_like(own).items():
        is_known = suspects.commits or suspects.companions
        if not is_known and symptom.move is None:
            continue
        when = "" if is_known else _when(symptom)
        if (key := (suspects.commits, suspects.companions, suspects.edited, when)) not in found:
            commits = _in_order(symptom, suspects, blame.commits)
            found[key] = Incident(commits, suspects.companions, when, edited=suspects.edited)
        incident = found[key]
        incident.symptoms.append(symptom)
        if suspects != own[symptom]:
            incident.inferred.add(symptom)
        elif suspects.bisected:
            incident.bisected.add(symptom.cell)
    return sorted(found.values(), key=_urgency)


def _urgency(incident: Incident) -> tuple[bool, bool, bool, int]:
    stands, first = any(it.stands for it in incident.symptoms), min(it.attempt for it in incident.symptoms)
    return not incident.is_trouble, not stands, not incident.failures, -first


def _narrowed_by_their_like(own: Mapping[Symptom, Suspects]) -> dict[Symptom, Suspects]:
    """Takes like symptoms of one job for one trouble if they share suspects, and leaves them only those."""
    shared: dict[Hashable, list[set[str]]] = defaultdict(list)
    joined: dict[Symptom, set[str]] = {}
    for symptom in sorted(own, key=lambda each: len(own[each].commits)):
        if (commits := own[symptom].commits) and not (own[symptom].companions or own[symptom].edited):
            known = shared[_kind(symptom)]
            overlapping = [each for each in known if not each.isdisjoint(commits)]
            if not overlapping:
                known.append(joined.setdefault(symptom, set(commits)))
            elif len(overlapping) == 1:  # of two, neither is the likelier
                joined[symptom] = overlapping[0]
                joined[symptom] &= commits
    return {
        symptom: suspects._replace(commits=frozenset(joined.get(symptom, suspects.commits)))
        for symptom, suspects in own.items()
    }


def _in_order(symptom: Symptom, suspects: Suspects, commits: Commits) -> list[Commit]:
    good, bad = symptom.ends
    ordered = [each for each in commits.added(good, bad) if each.hash in suspects.commits] if good else []
    others = suspects.commits - {each.hash for each in ordered}
    return ordered + [commits[each] for each in sorted(others)]


def _when(symptom: Symptom) -> str:
    good, bad = symptom.ends
    if not good or not bad:
        return symptom.when
    return f"no new commit, at {bad[:10]}" if good == bad else f"after {good[:10]}, up to {bad[:10]}"


def symptom_of(cell: Cell, change: Change) -> Symptom:
    return Symptom(
        cell, change.before, change.since, change.attempt, Move.of(change), when=steps.time_of(change)
    )


def failure_of(cell: Cell, good: Attempt | None, bad: Attempt, fingerprints: Fingerprints) -> Symptom:
    """The symptom of a cell that last passed in `good`, and first failed in `bad`."""
    symptom = Symptom(cell, None, bad.revision, bad.id, reason=bad.reason or bad.outcome)
    if good:
        symptom.before = good.revision
        is_current = partial(fingerprints.is_current, cell)
        symptom.edited = good.definition != bad.definition or is_current(good) != is_current(bad)
    return symptom


def standing(
    cells: Sequence[Cell], failing: Iterable[Cell], loader: Loader, fingerprints: Fingerprints
) -> list[Incident]:
    """The incidents behind the failures of those cells that may be `failing`, and the steps that soak has found."""
    ledger = loader.ledger
    symptoms = [symptom_of(*each) for each in steps.standing(cells, ledger, fingerprints)]
    streaks = {cell: found for cell in failing if (found := _failures_in_a_row(cell, ledger))}
    if not symptoms and not streaks:
        return []
    bisections = ledger.bisections()
    failed_at = {commit_of(each.revision) or "" for _, own in streaks.values() for each in own}
    commits = Commits(loader.campaign, {commit for row in bisections for commit in row.candidates.split()})
    dropped = commits.off_the_branch(failed_at)
    for cell, (before, failures) in streaks.items():
        # What a reset has taken off the branch is not to blame for a failure on it.
        kept = [each for each in failures if commit_of(each.revision) not in dropped]
        first = kept[-1] if failures[0] in kept else failures[-1]
        symptoms.append(failure_of(cell, before, first, fingerprints))
    return group(symptoms, Blame(commits, bisections, partial(trials_of, loader, fingerprints)))


def _failures_in_a_row(cell: Cell, ledger: Reader) -> tuple[Attempt | None, list[Attempt]] | None:
    """For a cell that is failing: its last pass, and the failures since, newest first."""
    failures: list[Attempt] = []
    before = None
    for attempt in results(cell, followed(ledger, cell)):
        if attempt.final:
            failures.append(attempt)
        elif attempt.repeat >= cell.spec.passes_wanted:
            before = attempt
            break
    return (before, failures) if failures else None
