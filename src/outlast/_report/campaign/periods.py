"""The columns of a history: each stay of the branch at a commit or, without a source, each sweep or round."""

from dataclasses import dataclass

from outlast._ledger.campaign.rows import Attempt, commits_of
from outlast._report.campaign.results import Results
from outlast._report.text import moment, shortened

_MOST_PLACED = 50  # commits of `run --at`, each of which costs a call of git


@dataclass(eq=False)
class Period:
    index: int
    kind: str  # commit, round or sweep
    key: str  # a revision, or a number
    name: str  # a full hash, or that number
    label: str
    title: str


class Periods:
    """The columns of a history, in the order of events. A commit that the branch went back to has two."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self.all: list[Period] = []
        self.of_attempt: dict[int, Period] = {}
        self.latest: dict[tuple[str, str], Period] = {}  # by kind and key
        self._followed: set[Period] = set()
        reached: dict[str, int] = {}  # by cell
        begun: set[int] = set()  # sweeps
        for attempt in results.attempts:
            if not attempt.counts:
                continue
            period, kind = self.latest.get(key := _key(attempt)), results.sweeps[attempt.sweep].kind
            if period and attempt.revision and kind != "at":
                # A slow turn of soak may still be at an older commit than others, but no cell goes back by itself.
                is_need = attempt.cell.partition("[")[0] in results.campaign.needed_jobs
                gone_back = reached.get(attempt.cell, 0) > period.index and not is_need
                starts_behind = attempt.sweep not in begun and period is not self.all[-1]
                if gone_back or (starts_behind and (kind == "run" or self._is_left(period))):
                    period = None
            period = self.of_attempt[attempt.id] = period or self._add(*key, attempt.started)
            if kind != "at":
                self._followed.add(period)
                reached[attempt.cell] = period.index
            begun.add(attempt.sweep)
        self._place_chosen_commits()

    def of_revision(self, revision: str, after: Period) -> Period:
        """The period for a result that stands again, since the branch has gone back to its commit."""
        period = self.latest["commit", revision]
        return (
            period
            if period.index > after.index or period not in self._followed
            else self._add("commit", revision)
        )

    def _is_left(self, period: Period) -> bool:
        return any(each in self._followed for each in self.all[period.index + 1 :])

    def _place_chosen_commits(self) -> None:
        """Moves each commit of `run --at` before the first commit that descends from it."""
        chosen = [each for each in self.all if each.kind == "commit" and each not in self._followed]
        names = {each.name for each in self.all if each.kind == "commit"}
        for period in chosen[-_MOST_PLACED:]:
            later = self._results.commits.descendants(period.name, names)
            place = next((index for index, each in enumerate(self.all) if each.name in later), len(self.all))
            if place < self.all.index(period):
                self.all.remove(period)
                self.all.insert(place, period)
        for index, period in enumerate(self.all):
            period.index = index

    def _add(self, kind: str, key: str, started: float | None = None) -> Period:
        when = f"first run {moment(started)} UTC" if started else "to which the branch went back"
        if kind == "commit":
            commits = commits_of(key)
            own = self._results.commits[commits.pop("")]
            about = [own.hash, *filter(None, [shortened(own.subject, 80), own.date])]
            about += [f"{name} {commit[:10]}" for name, commit in commits.items()]
            period = Period(len(self.all), kind, key, own.hash, own.hash[:10], ", ".join([*about, when]))
        else:
            period = Period(len(self.all), kind, key, key, f"{kind} {key}", f"{kind} {key}, {when}")
        self.all.append(period)
        self.latest[kind, key] = period
        return period


def _key(attempt: Attempt) -> tuple[str, str]:
    if attempt.revision:
        return "commit", attempt.revision
    return ("round", str(attempt.round)) if attempt.round else ("sweep", str(attempt.sweep))
