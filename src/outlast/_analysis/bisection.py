"""The search for a first bad commit.

It asks a `Test` of each commit and a `Graph` for the rest. Given the same answers it asks the same questions, so one
that was interrupted can start again and be answered from the ledger.
"""

import random
from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple, Protocol

_SEARCHES = 3


class Quality(StrEnum):
    GOOD = "good"
    BAD = "bad"
    UNTESTABLE = "untestable"


class Inconclusive(Exception):
    """The search cannot give an answer."""


class Confirmation(NamedTuple):
    holds: bool
    words: str = ""  # what was seen


class Graph(Protocol):
    async def merge_bases(self, good: str, bad: str) -> list[str]: ...

    async def candidates(self, bad: str, goods: Collection[str]) -> list[str]:
        """The commits that may be the first bad one, those that would halve the rest best coming first."""

    async def parent(self, commit: str) -> str | None: ...


class Test(Protocol):
    async def check_ends(self, good: str, bad: str) -> None:
        """Raise `Inconclusive` unless the ends are what they are said to be."""

    async def judge(self, commit: str) -> Quality: ...

    async def confirm(self, commit: str, parent: str) -> Confirmation:
        """Test the answer against its parent. If it does not hold, `judge` wants more evidence from then on."""


class Answer(NamedTuple):
    candidates: list[str]  # several if untestable commits leave a range
    words: str = ""


async def bisect(graph: Graph, test: Test, good: str, bad: str) -> Answer:
    if good == bad:
        raise Inconclusive("both ends are one commit: the cell fails only sometimes, or a companion broke it")
    bases = await graph.merge_bases(good, bad)
    if not bases:
        raise Inconclusive("the ends share no history")
    if bases == [bad]:
        raise Inconclusive("the bad end is an ancestor of the good one")
    await test.check_ends(good, bad)
    # After a force-push or from another branch, the search starts where the two histories part.
    for base in bases:
        if base != good and (quality := await test.judge(base)) is not Quality.GOOD:
            raise Inconclusive(f"the ends do not check out: their merge base is {quality}")
    # One wrong step leads to an innocent commit. The confirmation shows that, and the next search takes more care.
    for _ in range(_SEARCHES):
        candidates = await _search(graph, test, list(dict.fromkeys([good, *bases])), bad)
        if len(candidates) > 1:
            return Answer(candidates)
        # The first commit of a history that was merged in has no parent, so it is held against the good end.
        confirmation = await test.confirm(candidates[0], await graph.parent(candidates[0]) or good)
        if confirmation.holds:
            return Answer(candidates, confirmation.words)
    likeliest = candidates[0][:10]
    raise Inconclusive(f"cannot confirm the likeliest commit, {likeliest}: {confirmation.words}")


async def _search(graph: Graph, test: Test, goods: list[str], bad: str) -> list[str]:
    untestable: set[str] = set()
    while True:
        candidates = await graph.candidates(bad, goods)
        testable = [commit for commit in candidates if commit != bad and commit not in untestable]
        if not testable:
            return candidates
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
