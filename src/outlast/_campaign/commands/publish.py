"""Keeping pages current while `soak` runs. They are written by another process, which may take its time."""

import asyncio
import os
import time
from collections.abc import Sequence

from outlast._campaign.engine.runner import Runner
from outlast._campaign.waiting import at_most

_REST = 9  # times as long as the writing took, so that it has at most a tenth of a core


class Publisher:
    def __init__(self, runner: Runner, command: Sequence[str]) -> None:
        self._runner = runner
        self._command = command
        self._stale = True
        self._finishing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def wake(self) -> None:
        """There are new results."""
        self._stale = True
        if self._command and (self._task is None or self._task.done()):
            self._task = self._runner.spawn(self._publish())

    async def finish(self) -> None:
        self._finishing.set()
        if self._stale:
            self.wake()
        if self._task:
            await self._task

    async def _publish(self) -> None:
        while self._stale:
            self._stale = False
            await self._runner.committed()
            start = time.monotonic()
            done = await self._runner.supervisors.capture(self._command, env=os.environ, timeout=None)
            if done.status != 0:
                self._runner.warn(f"could not write the pages: {done.stderr.strip()[-500:]}")
            await at_most(_REST * (time.monotonic() - start), self._finishing)
