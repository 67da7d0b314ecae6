"""Waiting for an event, but not for ever."""

import asyncio
import contextlib


async def at_most(seconds: float | None, event: asyncio.Event) -> None:
    # Python 3.11's `wait_for` loses a cancellation that comes together with the event, and the runner would hang.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
