"""Which revisions a soak still uses. The folders and checkouts of the others go."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from outlast._campaign.engine.engine import Engine


class Revisions:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.newest = ""  # empty until the first fetch
        self.of_bisection: set[str] = set()
        self.of_adopted_trials: list[str] = []
        self._in_use: Counter[str] = Counter()  # by the number of turns on each
        self._tidied_for: set[str] = set()
        self._tidying = asyncio.Lock()

    @contextlib.contextmanager
    def using(self, revision: str) -> Iterator[None]:
        self._in_use[revision] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([revision])

    async def tidy(self, force: bool = False) -> None:
        async with self._tidying:
            if self._engine.campaign.spec.source and (force or self._tidied_for != self._live()):
                self._tidied_for = self._live()
                await self._engine.cleaner.retire(self._engine.fingerprints, self._is_stale)
                if self.newest:
                    self._engine.cleaner.drop_checkouts(but=self._live() | self._tidied_for)

    def _live(self) -> set[str]:
        return {*self._in_use, self.newest, *self.of_bisection}

    def _is_stale(self, revision: str, trial: bool) -> bool:
        if trial:
            return revision not in self.of_bisection and revision not in self.of_adopted_trials
        return self.newest not in ("", revision) and revision not in self._in_use
