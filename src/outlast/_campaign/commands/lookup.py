"""Asking git about the source without taking the ledger, and without writing anything."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.engine.source import Clone, clones
from outlast._campaign.waiting import Loop

R = TypeVar("R")


def ask_clones(
    campaign: Campaign, warn: Callable[[str], None], question: Callable[[dict[str, Clone]], Awaitable[R]]
) -> R:
    async def ask() -> R:
        with Path(os.devnull).open() as no_lock:
            supervisors = Supervisors(str(campaign.home), no_lock.fileno(), warn)
            try:
                return await question(clones(campaign, supervisors))
            finally:
                await supervisors.close()

    with asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(ask())
