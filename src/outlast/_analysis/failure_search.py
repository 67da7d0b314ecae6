"""The search for the commit that made a cell fail, whether it fails every time or only now and then.

One failure proves a commit bad, and a pass proves little. So the search keeps a probability for each commit and for
the failure rate, and runs whichever commit's result would say most. Once one commit is likely enough, it and its parent
must also differ by their own runs alone, which guards against a rate that is not the same at every bad commit.

Like `bisection`, it asks the same questions whenever it gets the same answers.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from outlast._analysis.bisection import Answer, Graph, Inconclusive, LimitReached, Quality, merge_bases
from outlast._analysis.commit_tests import Run, RunFailed, Tell

KEPT_BUILDS = 3  # of the commits that ran last; the search prefers those

_CONFIDENCE = 0.998
_CHANCE = 0.03  # at most, that the answer's failures would all have missed its parent if the two were alike
_LIKELIEST = 0.95  # of the probability, which the range holds when a limit ends the search
_EVERY_TIME = 0.7  # the prior probability of a failure that never misses
_SHAPE = 0.6  # the prior of any other rate is Beta(_SHAPE, 1), which leans to rare failures
_DOUBT = 16  # how many commits' worth of suspicion falls on a good end that is only known to have passed once
_TO_REPRODUCE = 50  # sets of repeats at the bad end
_MOST_SETS = 1000
# Of the probability, at which commits are considered.
_QUANTILES = (0.05, 0.15, 0.25, 0.35, 0.42, 0.5, 0.6, 0.8)
_GOOD_ENOUGH = 0.8  # of the best commit's information, for one that needs no build


class _Suspects(NamedTuple):
    """Commits that the results so far do not tell apart."""

    mask: int  # a bit for each
    each: float  # the probability that a given one is the first bad commit
    rate: float  # the expected failure rate if it is


class Belief:
    """How likely each commit is to be the first bad one.

    Each commit is a bit, oldest first. The lowest bits all stand for the good end, whose passes may have been luck.
    """

    def __init__(self, parents: Mapping[str, Sequence[str]], good: str, is_doubtful: bool) -> None:
        """`parents` has each commit between the ends after its parents. The good end stands in for any older one."""
        self.good = good
        self.parents = {
            commit: list(dict.fromkeys(each if each in parents else good for each in own)) or [good]
            for commit, own in parents.items()
        }
        self._children = defaultdict(list)
        for commit, own in self.parents.items():
            for parent in own:
                self._children[parent].append(commit)
        good_bits = 1 + len(parents) // 16 + (_DOUBT if is_doubtful else 0)
        self._commits = [*[good] * good_bits, *parents]
        self._bits = {commit: bit for bit, commit in enumerate(self._commits)}
        self._ancestors = {good: (1 << good_bits) - 1}
        self._failures = 0
        self._masks = {0: (1 << len(self._commits)) - 1}  # by the passes that their being bad makes lucky
        self._suspects = self._weigh()

    def record(self, commit: str, failed: bool) -> None:
        below, masks = self._ancestry(commit), defaultdict[int, int](int)
        for passes, mask in self._masks.items():
            if failed:
                masks[passes] |= mask & below
            else:
                masks[passes + 1] |= mask & below
                masks[passes] |= mask & ~below
        self._failures += failed
        self._masks = {passes: mask for passes, mask in masks.items() if mask}
        self._suspects = self._weigh()

    @property
    def rate(self) -> float:
        return sum(each.each * each.mask.bit_count() * each.rate for each in self._suspects)

    def chance(self, commits: Collection[str]) -> float:
        """The probability that the first bad commit is one of these."""
        return self._chance(sum(1 << self._bits[commit] for commit in commits))

    def information(self, commit: str) -> float:
        """How much one more result at this commit is expected to say about which is the first bad one."""
        below = self._ancestry(commit)
        shares = [(each.each * (each.mask & below).bit_count(), each.rate) for each in self._suspects]
        fails = sum(share * rate for share, rate in shares)
        return _entropy(fails) - sum(share * _entropy(rate) for share, rate in shares)

    def quantile(self, share: float) -> str:
        """The oldest commit up to which this share of the probability lies."""
        bits = range(len(self._commits) - 1)
        return self._commits[bisect.bisect_left(bits, share, key=lambda bit: self._chance((2 << bit) - 1))]

    def leaders(self, untestable: Collection[str]) -> list[str]:
        """The likeliest commit, with those that only untestable commits could tell from it. Oldest first."""
        mask = self._suspects[0].mask
        found = [self._commits[mask.bit_length() - 1]]
        seen = set(found)
        for commit in found:  # it grows meanwhile
            neighbours = [parent for parent in self.parents.get(commit, ()) if parent in untestable]
            if commit in untestable:
                neighbours += self._children[commit]
            new = [each for each in neighbours if each not in seen and mask >> self._bits[each] & 1]
            seen.update(new)
            found += new
        return sorted(found, key=self._bits.__getitem__)

    def likeliest(self) -> list[str]:
        """The commits that hold nearly all of the probability, oldest first. The good end stands for older ones."""
        mask = 0
        for suspects in self._suspects:
            if self._chance(mask) < _LIKELIEST:
                mask |= suspects.mask
        digits = reversed(f"{mask:b}")
        return list(dict.fromkeys(self._commits[bit] for bit, digit in enumerate(digits) if digit == "1"))

    def _chance(self, mask: int) -> float:
        return sum(each.each * (each.mask & mask).bit_count() for each in self._suspects)

    def _weigh(self) -> list[_Suspects]:
        """The suspects, likeliest first. The failure rate is integrated out, which has a closed form."""
        logs, rates = {}, {}
        for passes in sorted(self._masks):
            a, b = self._failures + _SHAPE, passes + 1
            logs[passes] = (
                math.log((1 - _EVERY_TIME) * _SHAPE) + math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
            )
            rates[passes] = a / (a + b)
            if not passes:
                sometimes = math.exp(logs[0])
                logs[0] = math.log(sometimes + _EVERY_TIME)
                rates[0] = (sometimes * rates[0] + _EVERY_TIME) / (sometimes + _EVERY_TIME)
        most = max(logs.values())
        weights = {passes: math.exp(log - most) for passes, log in logs.items()}
        total = sum(weight * self._masks[passes].bit_count() for passes, weight in weights.items())
        return [_Suspects(self._masks[passes], weights[passes] / total, rates[passes]) for passes in logs]

    def _ancestry(self, commit: str) -> int:
        """The commits that, if one of them is the first bad one, make this one bad."""
        if commit not in self._ancestors:
            mask, stack, digits = 0, [commit], bytearray(b"0" * len(self._commits))
            while stack:
                if (each := stack.pop()) in self._ancestors:
                    mask |= self._ancestors[each]
                elif digits[bit := self._bits[each]] == ord("0"):
                    digits[bit] = ord("1")
                    stack += self.parents[each]
            self._ancestors[commit] = mask | int(digits[::-1], 2)
        return self._ancestors[commit]


def _entropy(chance: float) -> float:
    return -chance * math.log(chance) - (1 - chance) * math.log(1 - chance) if 0 < chance < 1 else 0.0


class _GoodEndFails(Exception):
    """The good end has failed, or cannot be tested. The message says which."""


class FailureSearch:
    """Its unit is a set of `repeats` runs, which fails as soon as one of them does, as a cell's try would."""

    def __init__(self, graph: Graph, run: Run, tell: Tell, repeats: int) -> None:
        self._graph, self._run, self._tell, self._repeats = graph, run, tell, repeats
        self._results: list[tuple[str, bool]] = []  # of each set: its commit, and whether it failed
        self._sets: Counter[str] = Counter()  # these three are by commit
        self._runs: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._reasons: dict[str, str] = {}
        self._untestable: set[str] = set()
        self._recent: list[str] = []

    async def bisect(self, goods: Sequence[str], bad: str, *, is_doubtful: bool) -> Answer:
        """`goods` has the good end, and older commits in case that fails too. One that nobody chose `is_doubtful`."""
        for good in goods:
            bases = await merge_bases(self._graph, good, bad)
            belief = Belief(await self._graph.history(bad, bases), bases[0], is_doubtful)
            try:
                return await self._search(belief, bad)
            except LimitReached as limit:
                likeliest = belief.likeliest()
                if belief.good in likeliest:
                    return Answer(likeliest, "the first is the good end, which may itself be bad", str(limit))
                return Answer(likeliest, f"{_percent(belief.chance(likeliest))} likely", str(limit))
            except _GoodEndFails as failure:
                which = "the good one" if belief.good == good else "their merge base"
                problem = f"the ends do not check out: {which} is {failure}"
                if self._failures[belief.good]:
                    bad = belief.good
        if len(goods) > 1:
            problem += f", even as far back as {goods[-1][:10]}; give an older --good"
        raise Inconclusive(problem)

    async def _search(self, belief: Belief, bad: str) -> Answer:
        for commit, failed in self._results:
            if commit in belief.parents:
                belief.record(commit, failed)
        if not self._failures[bad]:
            await self._try(belief, bad, _TO_REPRODUCE)
        if bad in self._untestable:
            raise Inconclusive("the ends do not check out: the bad one is untestable")
        if not self._failures[bad]:
            raise Inconclusive(
                f"the ends do not check out: the bad one is good in all of {self._runs[bad]} runs;"
                " if it fails more rarely than that, raise --repeats"
            )
        await self._try(belief, belief.good, 1)
        while True:
            leaders = belief.leaders(self._untestable)
            own = max(leaders, key=lambda each: (self._failures[each], each not in self._untestable))
            parents = [parent for each in leaders for parent in belief.parents.get(each, ())]
            parents = [each for each in parents if each not in self._untestable and each not in leaders]
            if belief.good in leaders or belief.chance(leaders) < _CONFIDENCE:
                commit = self._most_informative(belief, [own, *parents])
            elif doubted := [parent for parent in parents if self._could_be_alike(own, parent)]:
                is_behind = self._sets[own] <= self._sets[doubted[0]] and own not in self._untestable
                commit = own if is_behind else doubted[0]
            else:
                return Answer(leaders, self._evidence(belief.chance(leaders), own, parents))
            await self._try(belief, commit, max(1, int(0.5 / belief.rate)))

    def _most_informative(self, belief: Belief, near_leader: Sequence[str]) -> str:
        commits = [*map(belief.quantile, _QUANTILES), *near_leader, *self._recent, belief.good]
        information = {
            commit: belief.information(commit)
            for commit in commits
            if commit not in self._untestable and (commit in belief.parents or commit == belief.good)
        }
        enough = _GOOD_ENOUGH * max(information.values())
        built = [commit for commit in self._recent if information.get(commit, -1) >= enough]
        return max(built or information, key=information.__getitem__)

    def _could_be_alike(self, commit: str, parent: str) -> bool:
        """Fisher's exact test, for a parent that has never failed. A failure or two may be the machine's."""
        sets, failures = self._sets[commit], self._failures[commit]
        chance = math.comb(sets, failures) / math.comb(sets + self._sets[parent], failures)
        return failures < 3 or chance > _CHANCE

    def _evidence(self, chance: float, commit: str, parents: Sequence[str]) -> str:
        failures, runs = self._failures[commit], self._runs[commit]
        before = sum(self._runs[parent] for parent in parents)
        return (
            f"it failed {failures} of {runs} runs, or {failures / runs:.0%}, and none of {before} failed"
            f" just before it; {_percent(chance)} sure"
        )

    async def _try(self, belief: Belief, commit: str, sets: int) -> None:
        """Run up to so many sets at a commit, until one fails."""
        self._recent = [commit, *(each for each in self._recent if each != commit)][:KEPT_BUILDS]
        for _ in range(sets):
            if len(self._results) >= _MOST_SETS:
                raise LimitReached(f"cannot tell after {self._runs.total():,} runs")
            if (failed := await self._run_set(commit)) is None:
                break
            self._results.append((commit, failed))
            self._sets[commit] += 1
            self._failures[commit] += failed
            belief.record(commit, failed)
            if failed:
                break
        if commit in self._untestable:
            quality, why = Quality.UNTESTABLE, self._reasons[commit]
        elif failures := self._failures[commit]:
            quality, why = Quality.BAD, f"{self._reasons[commit]} ({failures} of {self._runs[commit]} runs)"
        else:
            quality, why = Quality.GOOD, f"so far (0 of {self._runs[commit]} runs failed)"
        await self._tell(commit, quality, why)
        if commit == belief.good and quality is not Quality.GOOD:
            raise _GoodEndFails(quality)

    async def _run_set(self, commit: str) -> bool | None:
        """Whether the set failed, or None if the commit cannot be tested."""
        for _ in range(self._repeats):
            try:
                await self._run(commit)
            except RunFailed as failure:
                self._reasons[commit] = str(failure)
                if not failure.conclusive:
                    self._untestable.add(commit)
                    return None
                self._runs[commit] += 1
                return True
            self._runs[commit] += 1
        return False


def _percent(chance: float) -> str:
    """A probability, rounded down so that it never reads as certainty."""
    return f"{min(math.floor(chance * 1000), 999) / 10:g}%"
