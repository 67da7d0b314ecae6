"""Keeping pages current while `soak` runs. They are written by another process, which may take its time."""

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from outlast._campaign.engine.engine import Engine
from outlast._campaign.waiting import at_most

_REST = 9  # times as long as the writing took, so that it has at most a tenth of a core


@dataclass
class Publisher:
    _command: Sequence[str]
    _engine: Engine
    _stale: bool = True
    _finishing: asyncio.Event = field(default_factory=asyncio.Event)
    _task: asyncio.Task[None] | None = None

    def wake(self) -> None:
        """Have the pages written again, since there are new results."""
        self._stale = True
        if self._command and (self._task is None or self._task.done()):
            self._task = self._engine.tasks.spawn(self._publish())

    async def finish(self) -> None:
        self._finishing.set()
        if self._stale:
            self.wake()
        if self._task:
            await self._task

    async def _publish(self) -> None:
        while self._stale:
            self._stale = False
            await self._engine.ledger.committed()  # another process reads it
            start = time.monotonic()
            done = await self._engine.supervisors.capture(self._command, env=os.environ, timeout=None)
            if done.status != 0:
                self._engine.supervisors.warn(f"could not write the pages: {done.stderr.strip()[-500:]}")
            await at_most(_REST * (time.monotonic() - start), self._finishing)
