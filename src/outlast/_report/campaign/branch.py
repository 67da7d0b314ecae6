"""The branch, newest first: what each commit caused, what became of the cells at it, and which were never tested."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from outlast._campaign.state.commits import Commit
from outlast._campaign.state.incident import Incident
from outlast._ledger.campaign.rows import commit_of
from outlast._report.campaign.history import Entry, History
from outlast._report.campaign.periods import Period
from outlast._report.campaign.results import Record

_MOST_TESTED = 40
_MOST_UNTESTED = 10  # in a row, besides culprits

Results = Mapping[str, Sequence[tuple[Record, Entry]]]  # by the words of their mark


class Row(NamedTuple):
    commit: Commit | None  # None stands for `more` untested ones
    incidents: Sequence[Incident] = ()  # of which it is the cause, or a suspect
    results: Results | None = None
    note: str = ""
    more: int = 0


def rows(history: History, incidents: Sequence[Incident]) -> list[Row]:
    commits, periods = history.results.commits, history.commits
    if not periods:
        return []
    results: dict[Period, dict[str, list[tuple[Record, Entry]]]] = defaultdict(lambda: defaultdict(list))
    for record, entries in history.entries.items():
        for entry in entries:
            results[entry.period][entry.mark.words].append((record, entry))
    suspected = defaultdict(list)
    for incident in incidents:
        for commit in incident.commits:
            suspected[commit.hash].append(incident)
    culprits = {each.culprit for each in incidents}
    tested = {period.name for period in periods}
    tried = {commit_of(each.revision) for each in history.results.attempts if each.trial}

    def untested(found: list[Commit]) -> list[Row]:
        found = [each for each in found if each.hash not in tested]
        tested.update(each.hash for each in found)
        notes = {True: "tested only by a bisection", False: "never tested"}
        shown = [
            Row(each, suspected[each.hash], note=notes[each.hash in tried])
            for place, each in enumerate(found)
            if place < _MOST_UNTESTED or each in culprits
        ]
        if len(found) > len(shown):
            shown.append(Row(None, more=len(found) - len(shown)))
        return shown

    listed = (
        untested([commits.tip, *commits.added(periods[-1].name, commits.tip.hash)[1:]]) if commits.tip else []
    )
    for index in range(len(periods))[::-1][:_MOST_TESTED]:
        name = periods[index].name
        note = "not on the branch" if name in history.dropped else ""
        listed.append(Row(commits[name], suspected[name], results[periods[index]], note))
        listed += untested(commits.added(periods[index - 1].name, name)) if index else []
    return listed
