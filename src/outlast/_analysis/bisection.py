"""The search for a first bad commit by halving, where each commit can be judged: by a metric, or by its bounds.

It asks a `Test` of each commit and a `Graph` for the rest. Given the same answers it asks the same questions, so one
that was interrupted can start again and be answered from the ledger.
"""

import random
from collections.abc import AsyncIterator, Collection
from enum import StrEnum
from typing import NamedTuple, Protocol

_SEARCHES = 3


class Quality(StrEnum):
    GOOD = "good"
    BAD = "bad"
    UNTESTABLE = "untestable"


class Inconclusive(Exception):
    """The search cannot give an answer."""


class LimitReached(Exception):
    """The search may make no further run. The message says why."""


class Confirmation(NamedTuple):
    holds: bool
    words: str = ""  # what was seen
    step: tuple[float, float] | None = None  # a metric at the parent, and at the commit


class Graph(Protocol):
    async def merge_bases(self, good: str, bad: str) -> list[str]: ...

    async def candidates(self, bad: str, goods: Collection[str]) -> list[str]:
        """The commits that may be the first bad one, those that would halve the rest best coming first."""

    async def history(self, bad: str, goods: Collection[str]) -> dict[str, list[str]]:
        """The same commits, each after its parents, and with those."""

    async def parent(self, commit: str) -> str | None: ...


class Test(Protocol):
    async def check_ends(self, good: str, bad: str) -> None:
        """Raise `Inconclusive` unless the ends are what they are said to be."""

    async def judge(self, commit: str) -> Quality: ...

    async def confirm(self, commit: str, parent: str) -> Confirmation:
        """Test the answer against its parent. If it does not hold, `judge` wants more evidence from then on."""


class Answer(NamedTuple):
    candidates: list[str]  # several if untestable commits or a limit leave a range
    words: str = ""
    limit: str = ""  # what ended the search early, in which case the candidates are only the likeliest
    step: tuple[float, float] | None = None  # the confirmation's


async def merge_bases(graph: Graph, good: str, bad: str) -> list[str]:
    """Where the search starts. After a force-push or from another branch, that is where the two histories part."""
    if good == bad:
        raise Inconclusive("both ends are one commit: the cell fails only sometimes, or a companion broke it")
    bases = await graph.merge_bases(good, bad)
    if not bases:
        raise Inconclusive("the ends share no history")
    if bases == [bad]:
        raise Inconclusive("the bad end is an ancestor of the good one")
    return bases


async def bisect(graph: Graph, test: Test, good: str, bad: str) -> Answer:
    bases = await merge_bases(graph, good, bad)
    goods = list(dict.fromkeys([good, *bases]))
    candidates = await graph.candidates(bad, goods)
    try:
        await test.check_ends(good, bad)
        for base in bases:
            if base != good and (quality := await test.judge(base)) is not Quality.GOOD:
                raise Inconclusive(f"the ends do not check out: their merge base is {quality}")
        # One wrong step leads to an innocent commit. The confirmation shows that, and the next search takes more care.
        for _ in range(_SEARCHES):
            async for candidates in _narrow(graph, test, goods.copy(), bad):  # noqa: B007 (a limit reports it)
                pass
            if len(candidates) > 1:
                return Answer(candidates)
            # The first commit of a history that was merged in has no parent, so it is held against the good end.
            confirmation = await test.confirm(candidates[0], await graph.parent(candidates[0]) or good)
            if confirmation.holds:
                return Answer(candidates, confirmation.words, step=confirmation.step)
    except LimitReached as limit:
        left = set(candidates)
        return Answer(
            [each for each in await graph.history(bad, goods) if each in left], "unconfirmed", str(limit)
        )
    raise Inconclusive(f"cannot confirm the likeliest commit, {candidates[0][:10]}: {confirmation.words}")


async def _narrow(graph: Graph, test: Test, goods: list[str], bad: str) -> AsyncIterator[list[str]]:
    """Yields the candidates that are left, before each commit is judged and at the end."""
    untestable: set[str] = set()
    while True:
        yield (candidates := await graph.candidates(bad, goods))
        testable = [commit for commit in candidates if commit != bad and commit not in untestable]
        if not testable:
            return
        commit = testable[0]
        if candidates[0] in untestable:
            # Its neighbours are likely to be broken too. The seed makes a restart take the same path.
            commit = testable[int(random.Random(len(untestable)).random() ** 2 * len(testable))]
        quality = await test.judge(commit)
        if quality is Quality.GOOD:
            goods.append(commit)
        elif quality is Quality.BAD:
            bad = commit
        else:
            untestable.add(commit)
