"""Telling the user's saves from what a run writes itself, which must not start it again for ever."""

from collections import Counter
from collections.abc import Callable, Container
from enum import Enum, auto


class Verdict(Enum):
    NOTHING = auto()
    AFTERWARDS = auto()  # another run, once this one has ended
    AT_ONCE = auto()


class Saves:
    def __init__(self, digest: Callable[[str], str]) -> None:
        self._digest = digest
        self._digests: dict[str, str] = {}
        self._runs_disturbed: Counter[str] = Counter()  # by each file, since it last changed while none ran
        self._in_this_run: set[str] = set()
        self._existing: Container[str] = ()

    def begin_run(self, existing: Container[str]) -> None:
        self._existing, self._in_this_run = existing, set()

    def while_idle(self, path: str) -> Verdict:
        del self._runs_disturbed[path]
        self._digests[path] = self._digest(path)
        return Verdict.AT_ONCE

    def during_a_run(self, path: str, written: Container[str]) -> Verdict:
        """`written` has the files that the run's Python code has written. Its children's cannot be told from saves."""
        if path in written or not (path in self._existing or path.endswith(".py")):
            return Verdict.NOTHING
        earlier, self._digests[path] = self._digests.get(path), self._digest(path)
        if earlier == self._digests[path]:
            return Verdict.NOTHING
        if path.endswith(".py"):
            return Verdict.AT_ONCE
        # A file that changes in run after run is the suite's output.
        self._runs_disturbed[path] += path not in self._in_this_run
        self._in_this_run.add(path)
        return {1: Verdict.AT_ONCE, 2: Verdict.AFTERWARDS}.get(self._runs_disturbed[path], Verdict.NOTHING)
