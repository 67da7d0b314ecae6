"""All that one cause did to a campaign, taken together, so that it is told once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from outlast._analysis.intervals import median
from outlast._campaign import words
from outlast._campaign.state.blame import Suspects
from outlast._campaign.state.commits import Commit
from outlast._campaign.state.symptoms import Symptom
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
        groups = grouped_by((each for each in self.symptoms if each.move), lambda each: each.kind)
        return sorted(groups.values(), key=lambda own: (not own[0].is_worse, -abs(self._ratio(own) - 1)))

    @cached_property
    def heading(self) -> str:
        """Such as `commit 24c53594bf, Copy values`. A commit that is only a suspect is not named here."""
        if self.is_confirmed:
            return ("probably " if self.is_probable else "") + self._commits_in_words
        if self.when:
            return self.when
        return f"first seen {words.minute(min(each.started for each in self.symptoms))}, cause unconfirmed"

    @cached_property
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
                f"In a bisection, the commits before and after showed no such change{self._in_cells(alike)}."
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
