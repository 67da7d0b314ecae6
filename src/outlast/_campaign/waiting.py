"""The runner's loop, and waiting on it: for an event, and for tasks."""

import asyncio
import contextlib
import signal
from typing import Any


class Loop(asyncio.SelectorEventLoop):
    def close(self) -> None:
        # asyncio closes its socket before it gives that up, and a signal in between prints a traceback.
        signal.set_wakeup_fd(-1)
        super().close()


async def at_most(seconds: float | None, event: asyncio.Event) -> None:
    # Python 3.11's `wait_for` loses a cancellation that comes together with the event, and the runner would hang.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class TaskSet(set[asyncio.Task[Any]]):
    """Tasks that have not ended."""

    def track(self, task: asyncio.Task[Any]) -> None:
        self.add(task)
        task.add_done_callback(self.discard)

    async def drain(self) -> None:
        """Wait for every task, also for those that are added meanwhile."""
        while self:
            await asyncio.wait(self)

    async def cancel(self) -> None:
        for task in self:
            task.cancel()
        await asyncio.gather(*self, return_exceptions=True)
