"""How often the verdicts on numbers are right, in seeded simulations. They run outlast's own decisions, and no process.

A sample is its true value times three kinds of noise:
- skewed: log-normal with a deviation of 3%;
- outliers: one run in 50 takes 1.1 to 2 times as long;
- drift: the machine's speed wanders about 3% from its mean, and forgets over 50 runs.
"""

import asyncio
import math
import random
import statistics
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from benchmarks.measure import Row
from outlast._analysis import changes
from outlast._analysis.bisection import Inconclusive, bisect
from outlast._analysis.commit_tests import BoundsTest, MetricTest, RunFailed
from outlast._analysis.failure_search import FailureSearch
from outlast._analysis.intervals import RISK, Verdict, estimate
from outlast._campaign.config.metrics import THRESHOLD

COMMITS = 64


class Machine:
    def __init__(self, seed: object, noise: float = 0.03) -> None:
        self.dice = random.Random(str(seed))
        self.runs = 0
        self._noise = noise
        self._drift = self.dice.gauss(0, 0.03)

    def measure(self, true: float) -> float:
        dice = self.dice
        self.runs += 1
        self._drift = 0.98 * self._drift + dice.gauss(0, 0.03 * math.sqrt(1 - 0.98**2))
        outlier = dice.uniform(1.1, 2) if dice.random() < 0.02 else 1
        return true * outlier * math.exp(dice.gauss(self._drift, self._noise))

    def verdict(self, shift: float, repeats: int, among: int, interleaved: bool = True) -> Verdict:
        """Of one comparison in a table of `among`."""
        turns = [side for _ in range(repeats) for side in self.dice.sample((0, 1), 2)]
        samples: tuple[list[float], list[float]] = ([], [])
        for side in turns if interleaved else sorted(turns):
            samples[side].append(self.measure(1 + shift * side))
        return estimate(*samples, RISK / among).verdict("lower", THRESHOLD)


class Line:
    """A history without merges, whose commits are numbers."""

    async def merge_bases(self, good: str, bad: str) -> list[str]:
        return [good]

    async def candidates(self, bad: str, goods: Collection[str]) -> list[str]:
        good = max(map(int, goods))
        ordered = sorted(range(good + 1, int(bad) + 1), key=lambda each: abs(2 * each - good - int(bad)))
        return list(map(str, ordered))

    async def history(self, bad: str, goods: Collection[str]) -> dict[str, list[str]]:
        return {str(each): [str(each - 1)] for each in range(max(map(int, goods)) + 1, int(bad) + 1)}

    async def parent(self, commit: str) -> str:
        return str(int(commit) - 1)


async def bisection(seed: int, shift: float, bound: float | None = None) -> tuple[str, int]:
    """Whether it is right, wrong or has no answer, and the runs that it took."""
    machine = Machine(("bisect", seed))
    culprit = machine.dice.randint(1, COMMITS)

    async def measure(commit: str) -> dict[str, float]:
        return {"time": machine.measure(1 + shift * (int(commit) >= culprit))}

    async def tell(*_: object) -> None:
        pass

    if bound:
        test = BoundsTest(measure, tell, 3, lambda values: {"time": "slow"} if values["time"] > bound else {})
    else:
        test = MetricTest(measure, tell, "time", THRESHOLD, str)
    try:
        answer = await bisect(Line(), test, "0", str(COMMITS))
    except Inconclusive:
        return "none", machine.runs
    if len(answer.candidates) > 1:
        return "none", machine.runs
    return "right" if answer.candidates == [str(culprit)] and shift else "wrong", machine.runs


async def failure_search(
    seed: int, rate: Callable[[int], float], goods: tuple[int, ...] = (0,)
) -> tuple[str, int]:
    """The same for a failure. `rate` is given how many commits the one that runs comes after the first bad one."""
    dice, runs = random.Random(f"failure {seed}"), 0
    culprit = dice.randint(1, COMMITS)

    async def run(commit: str) -> dict[str, float]:
        nonlocal runs
        runs += 1
        if dice.random() < rate(int(commit) - culprit):
            raise RunFailed(commit, "it failed", conclusive=True)
        return {}

    async def tell(*_: object) -> None:
        pass

    try:
        answer = await FailureSearch(Line(), run, tell, 1).bisect(
            list(map(str, goods)), str(COMMITS), is_doubtful=len(goods) > 1
        )
    except Inconclusive:
        return "none", runs
    if answer.limit:
        return "none", runs
    return "right" if answer.candidates == [str(culprit)] else "wrong", runs


def steady(rate: float, before: float = 0) -> Callable[[int], float]:
    return lambda distance: rate if distance >= 0 else before


def soak(seed: int, turns: int, shift: float = 0, at: int = 20) -> tuple[int, int] | None:
    """The turn after which a step was first reported, and the turn that it named. A turn has five repeats."""
    machine, medians = Machine(("soak", seed)), []
    for turn in range(turns):
        for _ in range(100):  # the other cells' turns
            machine.measure(1)
        medians.append(statistics.median(machine.measure(1 + shift * (turn >= at)) for _ in range(5)))
        window = medians[-changes.WINDOW :]
        if step := changes.first_step(window, THRESHOLD):
            return turn, len(medians) - len(window) + step.first
    return None


def _false_alarms(campaigns: int, size: int, repeats: int, noise: float, interleaved: bool = True) -> float:
    def alarmed(machine: Machine) -> bool:
        verdicts = (machine.verdict(0, repeats, size, interleaved) for _ in range(size))
        return any(verdict in (Verdict.BETTER, Verdict.WORSE) for verdict in verdicts)

    return 100 * statistics.fmean(alarmed(Machine(("alike", seed), noise)) for seed in range(campaigns))


def _missed(shift: float, repeats: int, among: int) -> float:
    verdicts = (Machine(("shift", seed)).verdict(shift, repeats, among) for seed in range(2000))
    return 100 * statistics.fmean(verdict is not Verdict.WORSE for verdict in verdicts)


def _comparisons() -> Iterator[Row]:
    for campaigns, size, repeats, noise in (
        (200, 1000, 10, 0.03),
        (200, 1000, 5, 0.03),
        (1000, 1, 10, 0.03),
        (1000, 20, 10, 0.1),
    ):
        work = f"False alarms: like with like, in a table of {size:,}, {repeats} repeats, {noise:.0%} noise"
        yield Row(
            work,
            _false_alarms(campaigns, size, repeats, noise),
            "% of campaigns",
            5,
            f"{campaigns} campaigns",
        )
    share = _false_alarms(200, 20, 10, 0.03, interleaved=False)
    yield Row(
        "False alarms without `interleave`: 20 comparisons, 10 repeats",
        share,
        "% of campaigns",
        None,
        "200 campaigns",
    )
    for repeats, among, target in (
        (10, 1, 5),
        (10, 20, None),
        (20, 20, None),
        (10, 1000, None),
        (20, 1000, None),
    ):
        work = f"A 10% shift is missed: {repeats} repeats, in a table of {among:,}"
        yield Row(work, _missed(0.1, repeats, among), "%", target, "2,000 shifts")


def _bisections() -> Iterator[Row]:
    async def tally(shift: float, bound: float | None) -> list[tuple[str, int]]:
        return [await bisection(seed, shift, bound) for seed in range(1000)]

    for work, shift, bound in (
        ("--metric, 10% step", 0.1, None),
        ("--metric, 20% step", 0.2, None),
        ("on a bound at 10%, 20% step", 0.2, 1.1),
    ):
        ends, runs = zip(*asyncio.run(tally(shift, bound)), strict=True)
        detail = f"1,000 bisections of {COMMITS} commits; median {statistics.median(runs):g} runs"
        yield Row(f"`bisect` {work}: not the right commit", 100 - ends.count("right") / 10, "%", 5, detail)
        yield Row(f"`bisect` {work}: a wrong commit", ends.count("wrong") / 10, "%", 1)
    ends, _ = zip(*asyncio.run(tally(0, None)), strict=True)
    yield Row("`bisect` --metric, no step: any commit", ends.count("wrong") / 10, "%", 1)


def _failure_searches() -> Iterator[Row]:
    async def tally(rate: Callable[[int], float], goods: tuple[int, ...]) -> list[tuple[str, int]]:
        return [await failure_search(seed, rate, goods) for seed in range(1000)]

    for work, rate, goods, target in (
        ("100%", steady(1), (0,), 5),
        ("90%", steady(0.9), (0,), 5),
        ("50%", steady(0.5), (0,), 5),
        ("20%", steady(0.2), (0,), 5),
        ("5%", steady(0.05), (0,), None),
        ("50%, from a remembered pass that may be luck", steady(0.5), (63, 62, 60, 56, 48, 32, 0), 5),
        ("100%, and 1% before the commit", steady(1, before=0.01), (0,), None),
    ):
        ends, runs = zip(*asyncio.run(tally(rate, goods)), strict=True)
        detail = f"1,000 bisections of {COMMITS} commits; median {statistics.median(runs):g} runs, most {max(runs)}"
        work = f"`bisect`, failing at {work}"
        yield Row(f"{work}: not the right commit", 100 - ends.count("right") / 10, "%", target, detail)
        yield Row(f"{work}: a wrong commit", ends.count("wrong") / 10, "%", 1)


def _soaks() -> Iterator[Row]:
    alarms = sum(soak(seed, 100) is not None for seed in range(200))
    yield Row("`soak`: a false change in 100 turns", alarms / 2, "% of histories", None, "200 histories")
    for shift in (0.1, 0.2):
        found = [each for seed in range(200) if (each := soak(seed, 40, shift))]
        turns = statistics.median(turn - 19 for turn, _ in found)
        exact = sum(at == 20 for _, at in found)
        detail = f"200 histories; found after a median of {turns:g} turns, and {exact} at the very turn"
        yield Row(
            f"`soak`: a {shift:.0%} step is missed for 20 turns", 100 - len(found) / 2, "%", None, detail
        )


def run(folder: Path) -> Iterator[Row]:
    yield from _comparisons()
    yield from _bisections()
    yield from _failure_searches()
    yield from _soaks()
