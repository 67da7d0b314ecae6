"""The branch, newest first: what became of the cells at each commit, and which commits were never tested."""

from collections import Counter, defaultdict
from typing import NamedTuple

from outlast._ledger.campaign.rows import commit_of
from outlast._report.campaign.commits import Commit
from outlast._report.campaign.history import History
from outlast._report.campaign.periods import Period
from outlast._report.marks import Mark

_MOST_TESTED = 40
_MOST_UNTESTED = 10  # in a row


class Row(NamedTuple):
    commit: Commit | None  # None stands for `more` untested ones
    marks: Counter[Mark] | None = None
    note: str = ""
    more: int = 0


def rows(history: History) -> list[Row]:
    commits, periods = history.results.commits, history.commits
    if not periods:
        return []
    marks: dict[Period, Counter[Mark]] = defaultdict(Counter)
    for entries in history.entries.values():
        for entry in entries:
            marks[entry.period][entry.mark] += 1
    tested = {period.name for period in periods}
    tried = {commit_of(each.revision) for each in history.results.attempts if each.trial}

    def untested(found: list[Commit]) -> list[Row]:
        found = [each for each in found if each.hash not in tested]
        tested.update(each.hash for each in found)
        notes = {True: "tested only by a bisection", False: "never tested"}
        shown = [Row(each, None, notes[each.hash in tried]) for each in found[:_MOST_UNTESTED]]
        if len(found) > _MOST_UNTESTED:
            shown.append(Row(None, more=len(found) - _MOST_UNTESTED))
        return shown

    listed = (
        untested([commits.tip, *commits.between(periods[-1].name, commits.tip.hash)]) if commits.tip else []
    )
    for index in range(len(periods))[::-1][:_MOST_TESTED]:
        name = periods[index].name
        note = "not on the branch" if name in history.dropped else ""
        listed.append(Row(commits[name], marks[periods[index]], note))
        listed += untested(commits.between(periods[index - 1].name, name)) if index else []
    return listed
