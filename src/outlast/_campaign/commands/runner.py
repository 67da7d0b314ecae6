"""Makes this process the campaign runner, the one writer of a ledger: its locks, its loop and its engine."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.inputs import Snapshot
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.events import Emit, Warned
from outlast._campaign.state.cell_state import count_lost
from outlast._campaign.supervisor.main import MARK
from outlast._campaign.ui.console import Console
from outlast._campaign.waiting import Loop
from outlast._ledger.campaign import locks
from outlast._ledger.campaign.rows import Attempt
from outlast._system import processes
from outlast._system.errors import BadInput, Busy, CampaignError

R = TypeVar("R")
Main = Callable[[Engine], Coroutine[Any, Any, R]]

_BALLAST = 256 * 1024


def execute(
    campaign: Campaign, cells: Sequence[Cell], inputs: Snapshot, console: Console, main: Main[R]
) -> R:
    """Take the ledger, and run `main`, which is to work on `cells`, to its end. Raises `Stop` if it is stopped."""
    campaign.folder.claim()
    # Unlike `asyncio.run`, this waits for no thread, which might be hashing a huge file.
    with contextlib.closing(console), contextlib.closing(Loop()) as loop:
        return loop.run_until_complete(_execute(campaign, cells, inputs, console, main))


async def _execute(
    campaign: Campaign, cells: Sequence[Cell], inputs: Snapshot, console: Console, main: Main[R]
) -> R:
    folder = campaign.folder
    async with contextlib.AsyncExitStack() as held:
        if (writer_lock := locks.become_writer(folder.root)) is None:
            raise Busy(f"another outlast is writing {folder.ledger}; `outlast status` shows what it is doing")
        held.callback(os.close, writer_lock)
        ledger = held.enter_context(contextlib.closing(Ledger.open(folder.ledger)))
        lost = _mark_lost(campaign, ledger, console.handle)
        commands_lock = locks.hold_commands(folder.root, patience=processes.GRACE + 2)
        held.callback(os.close, commands_lock)
        with contextlib.suppress(OSError):  # `prune` must work on a full disk
            folder.ballast.write_bytes(bytes(_BALLAST))
        engine = Engine(campaign, inputs, ledger, commands_lock, console.handle)
        held.push_async_callback(engine.supervisors.close)

        async def to_the_end() -> R:
            engine.tasks.spawn(console.animate())
            _check_ready(engine, cells)
            for attempt in lost:
                engine.trash.discard(folder.temporary(attempt.id))
            result = await main(engine)
            await ledger.committed()  # which may send more folders to the trash
            engine.folders.drop_spares()
            await engine.trash.removals.drain()
            return result

        try:
            try:
                return await engine.tasks.run(to_the_end())
            finally:
                # On a full disk this makes room to record that attempts were cancelled, so that they use no try.
                folder.ballast.unlink(missing_ok=True)
                ledger.commit()
                await engine.backends.close()
        except (OSError, sqlite3.Error):
            if folder.ledger.exists():
                raise
            raise CampaignError(f"{folder.ledger} was removed or moved while outlast was using it") from None


def _check_ready(engine: Engine, cells: Sequence[Cell]) -> None:
    """Refuse, before anything runs, what would stop these cells later."""
    campaign = engine.campaign
    campaign.check_variables(cells)
    if not cells:
        return
    for warning in campaign.idle_entries:
        engine.warn(warning)
    cells = [cell for cell in cells if not cell.unavailable]
    used = {cell.partition for cell in cells if cell.spec.run}
    for partition in used.union(cell.build_partition for cell in cells if cell.spec.build):
        if cause := engine.backends.of(partition).missing():
            raise BadInput(f"{campaign.file}: partitions.{partition}: {cause}")
    # Cells that have `[[references]]` were warned of above.
    as_written = (cell.job for cell in cells if cell.spec.metrics is campaign.spec.jobs[cell.job].metrics)
    for job in dict.fromkeys(as_written):
        for name, metric in campaign.spec.jobs[job].metrics.items():
            if metric.reference is not None and not metric.bounded:
                key = f"jobs.{job}.metrics.{name}"
                engine.warn(f"{key}: with no `lower` or `upper`, its reference fails nothing")


def _mark_lost(campaign: Campaign, ledger: Ledger, emit: Emit) -> list[Attempt]:
    lost = [attempt for attempt in ledger.open_attempts() if attempt.token is None]
    if lost:
        _end_survivors(campaign, lost, emit)
    states = ledger.cell_states([attempt.fingerprint for attempt in lost])
    for attempt in lost:
        count_lost(state := states[attempt.fingerprint], attempt)
        ledger.save(attempt, state)
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(attempt.started))
        if attempt.outcome == "lost":
            emit(Warned(f"lost {attempt.cell}: the runner died during the {attempt.stage} that began {when}"))
    ledger.commit()
    return lost


def _end_survivors(campaign: Campaign, lost: Sequence[Attempt], emit: Emit) -> None:
    """End what had left its command's process group when a runner and a supervisor were killed together."""
    marks = {campaign.folder.output(attempt.id) for attempt in lost}
    if not locks.commands_alive(campaign.folder.root):  # or else supervisors are ending them too
        for process in processes.marked(MARK, marks):
            emit(Warned(f"ending {processes.describe(process)}, which a killed runner left"))
    processes.end(lambda: processes.marked(MARK, marks))
