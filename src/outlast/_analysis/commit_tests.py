"""How a bisection tells a good commit from a bad one: by a metric's bounds, or by where its value lies."""

import contextlib
import math
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field

from outlast._analysis.bisection import Confirmation, Inconclusive, Quality
from outlast._analysis.intervals import Estimate, estimate, median

Values = Mapping[str, float]
Run = Callable[[str], Awaitable[Values]]  # a commit's next run; raises `RunFailed`
Tell = Callable[[str, Quality, str | None], Awaitable[None]]  # a commit, and why it is so

_LEAD = 3  # by which one side's votes must be ahead; it doubles when an answer is not confirmed
_VOTES_PER_LEAD = 8  # at most
_LOOKS = (8, 12, 18, 27, 40, 60)  # samples on each side at which two commits are compared
_RISK = 0.002  # at each look
_LEAST_SHARE = 1 / 3  # of the change between the ends, which one commit must make


class RunFailed(Exception):
    def __init__(self, commit: str, why: str, conclusive: bool) -> None:
        """A failure is `conclusive` if the commit's own run failed, unlike a build."""
        super().__init__(why)
        self.commit = commit
        self.conclusive = conclusive


class NotOfBounds(Exception):
    """The bad end's values are within their bounds, or its run fails outright. That takes another search."""


def _undecided(bad: int, total: int, lead: int) -> bool:
    return abs(2 * bad - total) < lead and total < _VOTES_PER_LEAD * lead


@dataclass
class BoundsTest:
    """A commit is bad if most of a metric's values are out of bounds, and untestable if a run fails outright."""

    _run: Run
    _tell: Tell
    _repeats: int
    _breaches: Callable[[Values], Mapping[str, str]]  # by metric
    _lead: int = _LEAD
    _seen: dict[str, list[Mapping[str, str]]] = field(default_factory=lambda: defaultdict(list))
    _failures: dict[str, RunFailed] = field(default_factory=dict)
    _told: dict[str, tuple[Quality, str | None]] = field(default_factory=dict)

    async def check_ends(self, good: str, bad: str) -> None:
        await self._settle(bad)
        failure = self._failures.get(bad)
        if failure.conclusive if failure else not any(self._seen[bad]):
            raise NotOfBounds
        if (quality := await self.judge(bad)) is not Quality.BAD:
            hint = "" if failure else "; only some of its values are out of bounds, so try --metric"
            raise Inconclusive(f"the ends do not check out: the bad one is {quality}{hint}")
        if (quality := await self.judge(good)) is not Quality.GOOD:
            raise Inconclusive(f"the ends do not check out: the good one is {quality}")

    async def judge(self, commit: str) -> Quality:
        await self._settle(commit)
        quality, why = verdict = self._verdict(commit)
        if self._told.get(commit) != verdict:
            self._told[commit] = verdict
            await self._tell(commit, quality, why)
        return quality

    async def confirm(self, commit: str, parent: str) -> Confirmation:
        # Both again and in turns, since a bad spell of the machine's can convict a commit too.
        self._lead *= 2
        del self._seen[commit]
        self._seen.pop(parent, None)
        await self._settle(commit, parent)
        own, parents = await self.judge(commit), await self.judge(parent)
        if (own, parents) == (Quality.BAD, Quality.GOOD):
            return Confirmation(True)
        return Confirmation(False, f"run again, it is {own} and its parent is {parents}")

    async def _settle(self, *commits: str) -> None:
        """Run these commits in turns, until there is enough to judge each."""
        while wanting := [each for each in commits if self._wants_more(each)]:
            for commit in wanting:
                try:
                    values = await self._run(commit)
                    self._seen[commit].append(self._breaches(values))
                except RunFailed as failure:
                    self._failures[commit] = failure

    def _worst(self, commit: str) -> list[str]:
        """The breaches of the metric that has the most."""
        by_metric = defaultdict(list)
        for breaches in self._seen[commit]:
            for name, words in breaches.items():
                by_metric[name].append(words)
        return max(by_metric.values(), key=len, default=[])

    def _wants_more(self, commit: str) -> bool:
        if commit in self._failures:
            return False
        if (runs := len(self._seen[commit])) < self._repeats:
            return True
        return _undecided(len(self._worst(commit)), runs, self._lead)

    def _verdict(self, commit: str) -> tuple[Quality, str | None]:
        if failure := self._failures.get(commit):
            return Quality.UNTESTABLE, str(failure)
        if not (worst := self._worst(commit)):
            return Quality.GOOD, None
        runs = len(self._seen[commit])
        why = f"{worst[-1]} ({len(worst)} of {runs} runs)"
        if abs(2 * len(worst) - runs) < self._lead:
            return Quality.UNTESTABLE, f"too near the bound to tell: {why}"
        return Quality.BAD if 2 * len(worst) > runs else Quality.GOOD, why


@dataclass
class MetricTest:
    """A commit is bad if its value is nearer the bad end's than the good end's.

    Each of its runs is paired with one of the good end, so that a machine which drifts moves both.
    """

    _run: Run
    _tell: Tell
    _name: str
    _threshold: float
    _describe: Callable[[Estimate], str]
    fewest: int = 1  # pairs of runs for each commit
    before_pair: Callable[[str, str], None] | None = None  # is told the two commits
    _lead: int = _LEAD
    _good: str = ""
    _change: float = 0.0  # from the good end to the bad: a fraction or, if not `_relative`, a difference
    _relative: bool = True
    _shares: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # of that change
    _qualities: dict[str, Quality] = field(default_factory=dict)
    _dice: random.Random = field(default_factory=lambda: random.Random(0))

    async def check_ends(self, good: str, bad: str) -> None:
        with self._failing("the ends do not check out"):
            found, old, new = await self._compare(good, bad, self._threshold)
        if not found.moved(self._threshold):
            seen = f"the bad one is {self._describe(found)}, over {len(new)} runs of each"
            raise Inconclusive(f"the ends do not differ by the threshold, {self._threshold:.1%}: {seen}")
        self._good, self._relative = good, min(*old, *new) > 0
        self._change = found.ratio - 1 if self._relative else median(new) - median(old)
        if not self._change:
            raise Inconclusive(f"the ends have the same median of {self._name}")
        await self._tell(bad, Quality.BAD, f"against the good end: {self._describe(found)}")

    async def judge(self, commit: str) -> Quality:
        shares, known = self._shares[commit], len(self._shares[commit])
        if self._qualities.get(commit) is Quality.UNTESTABLE:
            return Quality.UNTESTABLE
        try:
            while len(shares) < self.fewest or _undecided(_past_half(shares), len(shares), self._lead):
                shares.append(self._share(*await self._pair(self._good, commit)))
        except RunFailed as failure:
            if failure.commit != commit:
                raise Inconclusive(f"the good end has failed: {failure}") from None
            quality, why = Quality.UNTESTABLE, str(failure)
        else:
            quality = Quality.BAD if median(shares) > 0.5 else Quality.GOOD
            why = f"{self._name} is nearer the bad end in {_past_half(shares)} of {len(shares)} runs"
        self._qualities[commit] = quality
        if len(shares) > known or quality is Quality.UNTESTABLE:
            await self._tell(commit, quality, why)
        return quality

    async def confirm(self, commit: str, parent: str) -> Confirmation:
        least = _LEAST_SHARE * abs(self._change) if self._relative else 0.0
        with self._failing(f"cannot confirm {commit[:10]}"):
            found, old, new = await self._compare(parent, commit, least)
        words = f"against its parent it is {self._describe(found)}, over {len(new)} runs of each"
        share = (found.ratio - 1) / self._change if self._relative else self._share(median(old), median(new))
        if found.differs and share >= _LEAST_SHARE:
            if share < 1 - _LEAST_SHARE:
                words += f"; that is {share:.0%} of the change between the ends"
            return Confirmation(True, words, _step(found, old, new))
        self._lead *= 2
        return Confirmation(False, f"{words}; the change may be spread over several commits")

    def _share(self, old: float, new: float) -> float:
        return (new - old) / (abs(old) if self._relative and old else 1) / self._change

    async def _compare(
        self, first: str, second: str, least: float
    ) -> tuple[Estimate, list[float], list[float]]:
        """Run two commits in turns until they surely differ by `least`, or surely do not."""
        old: list[float] = []
        new: list[float] = []
        for size in _LOOKS:
            while len(old) < max(size, self.fewest):
                before, after = await self._pair(first, second)
                old.append(before)
                new.append(after)
            found = estimate(old, new, _RISK)
            if found.moved(least) or 1 - least <= found.low <= found.high <= 1 + least:
                break
        return found, old, new

    async def _pair(self, first: str, second: str) -> tuple[float, float]:
        values = {}
        if self.before_pair:
            self.before_pair(first, second)
        for commit in self._dice.sample((first, second), 2):
            if self._name not in (measured := await self._run(commit)):
                why = f"its run has no {self._name}, only {', '.join(measured):.300}"
                raise RunFailed(commit, why, conclusive=False)
            values[commit] = measured[self._name]
        return values[first], values[second]

    @contextlib.contextmanager
    def _failing(self, what: str) -> Iterator[None]:
        try:
            yield
        except RunFailed as failure:
            raise Inconclusive(f"{what}: {failure.commit[:10]} is untestable: {failure}") from None


def _step(found: Estimate, old: list[float], new: list[float]) -> tuple[float, float]:
    """The level before and after, such that their ratio is the estimate's. That of the medians is a little off."""
    before = median(old)
    if before and math.isfinite(found.ratio):
        return before, before + (found.ratio - 1) * abs(before)
    return before, median(new)


def _past_half(shares: list[float]) -> int:
    return sum(share > 0.5 for share in shares)
