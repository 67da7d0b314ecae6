"""All that one cause did to a campaign, taken together, so that it is told once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from outlast._analysis.intervals import median
from outlast._campaign import words
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.state import steps
from outlast._campaign.state.blame import Blame, Suspects, trials_of
from outlast._campaign.state.commits import Commit, Commits
from outlast._campaign.state.history import followed, results
from outlast._campaign.state.loading import Loader
from outlast._campaign.state.symptoms import Symptom, failure_of, symptom_of
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, commit_of
from outlast._system.grouping import grouped_by
from outlast._system.quantities import counted, some_of

_MOST_METRICS = 4  # in one line


@dataclass(eq=False)
class Incident:
    """Symptoms that have the same suspects."""

    _commits: list[Commit]
    companions: Sequence[tuple[str, str, str]]
    edited: bool  # the jobs were changed at the same time
    is_confirmed: bool  # a bisection has traced one of them to the commits
    when: str  # said where there are no suspects
    symptoms: list[Symptom] = field(default_factory=list)
    # What each one's own runs say. They may leave further commits in doubt, if it is here since others like it are.
    own: dict[Symptom, Suspects] = field(default_factory=dict)

    @cached_property
    def inferred(self) -> set[Symptom]:
        return {each for each in self.symptoms if len(self.own[each].commits) > len(self._commits)}

    @cached_property
    def bisected(self) -> set[Symptom]:
        return {each for each in self.symptoms if self.own[each].bisected} - self.inferred

    @cached_property
    def cleared(self) -> set[Symptom]:
        return {each for each in self.symptoms if self.own[each].cleared}

    @property
    def commits(self) -> list[Commit]:
        """Those that may be the cause, the newest first."""
        return [] if len(self.cleared) == len(self.symptoms) else self._commits

    @property
    def culprit(self) -> Commit | None:
        return self._commits[0] if self.is_confirmed and len(self._commits) == 1 else None

    @property
    def is_probable(self) -> bool:
        """Whether its cause rests on the bisection of other cells, or of other metrics."""
        return self.is_confirmed and not self.bisected

    @property
    def is_trouble(self) -> bool:
        return any(each.is_trouble for each in self.symptoms)

    @property
    def failures(self) -> list[Symptom]:
        return [each for each in self.symptoms if each.move is None]

    @cached_property
    def moves(self) -> list[list[Symptom]]:
        """The steps, in a list for each metric and direction. The worse come first, and then the larger."""
        groups = grouped_by((each for each in self.symptoms if each.move), _kind)
        return sorted(groups.values(), key=lambda own: (not own[0].is_worse, -abs(self._ratio(own) - 1)))

    @property
    def heading(self) -> str:
        """Such as `commit 24c53594bf, Copy values`. A commit that is only a suspect is not named here."""
        if self.is_confirmed:
            return ("probably " if self.is_probable else "") + self._commits_in_words
        if self.when:
            return self.when
        return f"first seen {words.minute(min(each.started for each in self.symptoms))}, cause unconfirmed"

    @property
    def suspects(self) -> list[str]:
        """What may be the cause, where none is confirmed."""
        if self.is_confirmed or not self.commits:
            return self.other_suspects
        return [self._commits_in_words, *self.other_suspects]

    @property
    def other_suspects(self) -> list[str]:
        """Those that are not among `commits`."""
        if self.is_confirmed or self.when:
            return []
        found = [f"{name} going from {old[:10]} to {new[:10]}" for name, old, new in self.companions]
        if self.edited:
            found.append("a change to the job or its inputs")
        if self.cleared.intersection(self.failures):
            found.append("an older commit")
        found.append("the machine")
        if self.failures:
            found.append("chance")
        return found

    @property
    def _commits_in_words(self) -> str:
        newest, oldest = self._commits[0], self._commits[-1]
        if newest is oldest:
            return f"commit {newest.hash[:10]}, {newest.subject:.100}".removesuffix(", ")
        return f"one of {len(self._commits):,} commits, from {oldest.hash[:10]} to {newest.hash[:10]}"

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
        said = []
        if self.is_probable:
            said.append("A bisection has traced like trouble to it.")
        elif self.bisected:
            how = "Found and measured" if any(self.own[each].move for each in self.bisected) else "Found"
            said.append(f"{how} by bisection{self._in_cells(self.bisected)}.")
        if failing := self.cleared.intersection(self.failures):
            said.append(f"In a bisection, the commit that last passed failed too{self._in_cells(failing)}.")
        if alike := self.cleared - failing:
            said.append(
                f"In a bisection, the commits before and after measured alike{self._in_cells(alike)}."
            )
        if inferred := {each.cell for each in self.inferred}:
            said.append(f"For {counted(len(inferred), 'cell')} it is the likeliest of several commits.")
        return " ".join(said)

    def _in_cells(self, symptoms: Iterable[Symptom]) -> str:
        some, cells = len({each.cell for each in symptoms}), len({each.cell for each in self.symptoms})
        return f" in {some:,} of the {cells:,} cells" if some < cells else ""

    def __str__(self) -> str:
        sizes = some_of([self.size_of(each) for each in self.moves], _MOST_METRICS)
        return f"{self.heading}: {self.extent}" + (f" ({sizes})" if sizes else "")

    def size_of(self, symptoms: Sequence[Symptom]) -> str:
        """One figure for like steps in one metric, such as `ops 30% slower`."""
        assert symptoms[0].move
        return symptoms[0].move.describe(symptoms[0].cell.spec, self._ratio(symptoms))

    def _ratio(self, symptoms: Sequence[Symptom]) -> float:
        """The median over the cells. A bisection's figures come first, since they are free of the machine's drift."""
        measured = [move for each in symptoms if (move := self.own[each].move)]
        return median([move.ratio for move in measured or (each.move for each in symptoms) if move])

    def part(self, symptoms: list[Symptom]) -> "Incident":
        """The incident as far as it concerns some of its symptoms."""
        return replace(self, symptoms=symptoms)


def _kind(symptom: Symptom) -> Hashable:
    """A key that is equal for symptoms that look alike."""
    if (move := symptom.move) is None:
        return symptom.cell.job, symptom.reason
    rungs = (move.old, move.new) if move.metric == symptom.cell.spec.rung_metric else ()
    return symptom.cell.job, move.metric, move.rises, rungs


def _charge(symptom: Symptom, suspects: Suspects) -> Hashable:
    """What a conviction covers. That a commit broke one cell does not show that it slowed another."""
    return suspects.commits, symptom.move is None, symptom.is_worse


def group(symptoms: Iterable[Symptom], blame: Blame) -> list[Incident]:
    """Incidents, with troubles first and then the newest. A failure that has no suspect is in none."""
    own = {each: blame.suspects(each) for each in symptoms}
    narrowed = _narrowed_by_their_like(own)
    convicted = {_charge(symptom, suspects) for symptom, suspects in narrowed.items() if suspects.bisected}
    found: dict[Hashable, Incident] = {}
    for symptom, suspects in narrowed.items():
        is_known = suspects.commits or suspects.companions
        if not is_known and symptom.move is None:
            continue
        is_confirmed = suspects.is_of_commits_alone and _charge(symptom, suspects) in convicted
        shared = suspects.companions, suspects.edited, is_confirmed, "" if is_known else _when(symptom)
        if (key := (suspects.commits, *shared)) not in found:
            found[key] = Incident(_in_order(symptom, suspects, blame.commits), *shared, own=own)
        found[key].symptoms.append(symptom)
    return sorted(found.values(), key=_urgency)


def _urgency(incident: Incident) -> tuple[bool, bool, bool, bool, int]:
    stands, first = any(it.stands for it in incident.symptoms), min(it.attempt for it in incident.symptoms)
    return not incident.is_trouble, not stands, not incident.failures, not incident.is_confirmed, -first


def _narrowed_by_their_like(own: Mapping[Symptom, Suspects]) -> dict[Symptom, Suspects]:
    """Takes like symptoms of one job for one trouble if they share suspects, and leaves them only those."""
    shared: dict[Hashable, list[set[str]]] = defaultdict(list)
    joined: dict[Symptom, set[str]] = {}
    for symptom in sorted(own, key=lambda each: len(own[each].commits)):
        if (commits := own[symptom].commits) and own[symptom].is_of_commits_alone:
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
