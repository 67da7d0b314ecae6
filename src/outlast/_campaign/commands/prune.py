"""`outlast prune`: old logs, scratch folders and checkouts go; results never do."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator

from outlast._campaign.commands.runner import execute
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.inputs import Inputs, Snapshot
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.retire import scratch_folders
from outlast._campaign.supervisor.folders import remove
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign.reader import Reader
from outlast._system.errors import Busy


def prune(campaign: Campaign, keep: float, console: Console) -> int:
    if not campaign.folder.ledger.exists():
        console.say("Nothing has run yet, so there is nothing to prune.")
        return 0
    before = time.time() - keep
    try:
        said = execute(campaign, (), Snapshot(Inputs(campaign), {}), console, lambda it: _prune(it, before))
    except Busy:
        with campaign.read_ledger() as ledger:
            old_attempts = _old_attempts(ledger, before)
        logs = sum(_remove_logs(campaign, old_attempts, remove))
        said = f"Removed {logs} logs. Scratch folders and checkouts are left to the outlast that is running."
    console.say(said)
    return 0


def _old_attempts(ledger: Reader, before: float) -> set[str]:
    ended = (attempt for attempt in ledger.attempts() if attempt.outcome != "running")
    return {str(each.id) for each in ended if each.started + (each.seconds or 0) < before}


def _remove_logs(campaign: Campaign, attempts: set[str], discard: Callable[[str], None]) -> Iterator[int]:
    """Remove these attempts' logs and result files. Yields how many logs went from each folder of a thousand."""
    shelves = [path for path in campaign.folder.attempts.glob("*") if path.is_dir()]
    shelves.sort(key=lambda path: path.name.zfill(20))
    for shelf in shelves:
        old = [entry for entry in shelf.iterdir() if entry.name.partition(".")[0] in attempts]
        for entry in old:
            with contextlib.suppress(FileNotFoundError):  # a runner removes temporary folders too
                (discard if entry.is_dir() else os.unlink)(str(entry))
        if shelf != shelves[-1]:  # which a runner may be about to use
            with contextlib.suppress(OSError):
                shelf.rmdir()
        yield sum(entry.name.partition(".")[2] == "log" for entry in old)


async def _prune(engine: Engine, before: float) -> str:
    campaign, folder, ledger, trash = engine.campaign, engine.campaign.folder, engine.ledger, engine.trash
    queued = ledger.open_attempts()  # a dead runner's Slurm jobs, which may use any folder of their revision
    in_use = {attempt.revision for attempt in queued}
    old_attempts, logs = _old_attempts(ledger, before), 0
    for count in _remove_logs(campaign, old_attempts, trash.discard):
        logs += count
        await asyncio.sleep(0)  # lets a signal in
    # A state that says its folder is there is not trusted without a look, so none needs changing.
    stages = {
        path
        for path, state in scratch_folders(campaign, ledger)
        if not (state and state.revision in in_use)
        and (state is None or state.attempt is None or str(state.attempt) in old_attempts)
        and os.lstat(path).st_mtime < before
    }
    needed = folder.checkouts_of(*in_use)
    checkouts = [
        path for path in folder.checkouts.glob("*") if path not in needed and path.stat().st_mtime < before
    ]
    # A tree may hold a build, and so stays for as long as its scratch folder does.
    staying = {path.name.rpartition("-")[2] for path in folder.stages.glob("*") if str(path) not in stages}
    trees = [path for path in folder.trees.glob("*/*") if path.stem not in staying]
    for path in (*stages, *map(str, checkouts), *map(str, trees)):
        trash.discard(path)
    return f"Removed {logs} logs, {len(stages)} scratch folders and {len(checkouts)} checkouts."
