"""What a report has to tell: each incident once, and the cells that need attention for other reasons."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from outlast._campaign.config.cells import Cell
from outlast._campaign.state import incidents
from outlast._campaign.state.blame import Blame
from outlast._campaign.state.incident import Incident
from outlast._campaign.state.symptoms import Symptom, failure_of
from outlast._report.campaign.attention import Concern, concerns
from outlast._report.campaign.changes import changes
from outlast._report.campaign.history import Entry, History
from outlast._report.campaign.results import Record, Results
from outlast._report.marks import MARKS, Mark
from outlast._system.grouping import grouped_by

_MOST_RECOVERED = 200  # failures that have ended, each of which may cost a call of git


@dataclass
class Findings:
    incidents: list[Incident] = field(default_factory=list)
    concerns: list[Concern] = field(default_factory=list)  # those that are in no incident
    failing: dict[Symptom, Concern] = field(default_factory=dict)  # the others

    @property
    def troubles(self) -> list[Incident]:
        return [each for each in self.incidents if each.is_trouble]

    @property
    def others(self) -> list[Incident]:
        """Changes for the better, unsure ones, and troubles that have ended."""
        return [each for each in self.incidents if not each.is_trouble]

    def concerns_of(self, incident: Incident) -> list[Concern]:
        return [self.failing[each] for each in incident.symptoms if each in self.failing]

    def split(self, key: Callable[[Cell], Hashable]) -> dict[Hashable, "Findings"]:
        """The findings of each job, or of each cell."""
        parts: dict[Hashable, Findings] = defaultdict(lambda: Findings(failing=self.failing))
        for incident in self.incidents:
            for name, symptoms in grouped_by(incident.symptoms, lambda each: key(each.cell)).items():
                parts[name].incidents.append(incident.part(symptoms))
        for concern in self.concerns:
            parts[key(concern.record.cell)].concerns.append(concern)
        return parts


def findings(history: History) -> Findings:
    results, found = history.results, concerns(history.results, history)
    failing = {_failure(results, each.record, *each.turn): each for each in found if each.turn}
    ended = (
        each for record in results.records for each in _recovered(results, record, history.entries[record])
    )
    recovered = heapq.nlargest(_MOST_RECOVERED, ended, key=lambda each: each.attempt)
    blame = Blame(results.commits, results.bisections, results.trials)
    grouped = incidents.group([*failing, *changes(history), *recovered], blame)
    told = {each: failing[each] for incident in grouped for each in incident.symptoms if each in failing}
    records = {concern.record for concern in told.values()}
    return Findings(grouped, [each for each in found if each.record not in records], told)


def _failure(results: Results, record: Record, good: Entry | None, bad: Entry) -> Symptom:
    return failure_of(record.cell, good.attempt if good else None, bad.attempt, results.fingerprints)


def _recovered(results: Results, record: Record, entries: Sequence[Entry]) -> Iterator[Symptom]:
    """Each time that a cell began to fail from one commit to the next, and has passed since."""
    decided = [each for each in entries if each.attempt.revision and (each.passed or each.failed)]
    while decided and decided[-1].failed:
        decided.pop()
    for good, bad in pairwise(decided):
        # One that also passed at that commit says nothing of the commit.
        if good.passed and bad.failed and not bad.complete:
            symptom = _failure(results, record, good, bad)
            symptom.stands = False
            yield symptom


def mark_of(symptoms: Sequence[Symptom]) -> Mark:
    """The mark for like steps in one metric."""
    first = symptoms[0]
    assert first.move
    if not any(each.move and each.move.sure for each in symptoms):
        return MARKS["unsure"]
    metric = first.cell.spec.metric(first.move.metric)
    if metric is None or metric.direction is None:
        return MARKS["unsure"]._replace(words="moved")
    return MARKS["worse" if first.is_worse else "better"]
