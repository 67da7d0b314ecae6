"""`outlast prune`: old logs, scratch folders and checkouts go; results never do."""

import contextlib
import os
import time
from pathlib import Path

from outlast._campaign.commands.runner import execute
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.retire import scratch_folders
from outlast._campaign.engine.trash import Trash
from outlast._campaign.ui.console import Console


def prune(campaign: Campaign, keep: float, console: Console) -> int:
    if not campaign.folder.ledger.exists():
        console.say("Nothing has run yet, so there is nothing to prune.")
        return 0
    before = time.time() - keep
    console.say(
        execute(campaign, (), console, lambda ledger, _, trash, __: _prune(campaign, ledger, trash, before))
    )
    return 0


async def _prune(campaign: Campaign, ledger: Ledger, trash: Trash, before: float) -> str:
    folder = campaign.folder
    queued = ledger.open_attempts()  # a dead runner's Slurm jobs, which may use any folder of their revision
    in_use = {attempt.revision for attempt in queued}
    ended = (attempt for attempt in ledger.attempts() if attempt.outcome != "running")
    old_attempts = {str(each.id) for each in ended if each.started + (each.seconds or 0) < before}
    logs = 0
    for shelf in filter(Path.is_dir, folder.attempts.glob("*")):
        for entry in list(shelf.iterdir()):
            number, _, suffix = entry.name.partition(".")
            if number in old_attempts:
                logs += suffix == "log"
                if entry.is_dir():
                    trash.discard(str(entry))
                else:
                    entry.unlink()
        with contextlib.suppress(OSError):
            shelf.rmdir()
        await ledger.committed()  # lets a signal in

    # A state that says its folder is there is not trusted without a look, so none needs changing.
    stages = [
        path
        for path, state in scratch_folders(campaign, ledger)
        if not (state and state.revision in in_use)
        and (state is None or state.attempt is None or str(state.attempt) in old_attempts)
        and os.lstat(path).st_mtime < before
    ]
    needed = folder.checkouts_of(*in_use)
    checkouts = [
        path for path in folder.checkouts.glob("*") if path not in needed and path.stat().st_mtime < before
    ]
    for path in (*stages, *map(str, checkouts)):
        trash.discard(path)
    return f"Removed {logs} logs, {len(stages)} scratch folders and {len(checkouts)} checkouts."
