"""Removing what was built for commits that have been left behind."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.trash import Trash
from outlast._campaign.engine.work import Work
from outlast._campaign.state.cell_state import has_passed
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import CellState, Folder
from outlast._system.errors import BadInput


def scratch_folders(campaign: Campaign, ledger: Reader) -> Iterator[tuple[str, CellState | None]]:
    """Each scratch folder on disk, and whose it is."""
    paths = {path.name.rpartition("-")[2]: str(path) for path in campaign.folder.stages.glob("*")}
    states = ledger.cell_states(list(paths))
    return ((path, states.get(fingerprint)) for fingerprint, path in paths.items())


def _file_of(ledger: Reader, state: CellState) -> str | None:
    """The campaign file whose attempt last used the folder."""
    attempts = ledger.latest_attempts(state.cell)
    sweep = next((each.sweep for each in attempts if each.fingerprint == state.fingerprint), 0)
    return ledger.file_of(sweep)


@dataclass
class Cleaner:
    """Removes the scratch folders and checkouts of old revisions."""

    _campaign: Campaign
    _ledger: Ledger
    _trash: Trash
    _pipeline: Pipeline

    async def clean_up(self, work: Work) -> None:
        done = asyncio.Event()
        self._pipeline.clean(work, done.set)
        await done.wait()

    async def retire(self, fingerprints: Fingerprints, stale: Callable[[str, bool], bool]) -> None:
        """Clean up and remove the folders that are `stale`, given their revision and whether a trial made them.

        The folder of a cell's latest failure stays for inspection, and so do those of jobs that say `keep`.
        """
        campaign, ledger = self._campaign, self._ledger
        found = [(path, each) for path, each in scratch_folders(campaign, ledger) if each and each.revision]
        in_use = {(attempt.revision, bool(attempt.trial)) for attempt in ledger.open_attempts()}
        wanted = {state.cell for _, state in found}
        cells = {cell.id: cell for cell in campaign.needs_first if cell.id in wanted}
        # Dependants first, since a cleanup may use the folders of its cell's needs.
        order = {name: position for position, name in enumerate(reversed(cells))}
        for path, state in sorted(found, key=lambda each: order.get(each[1].cell, -1)):
            cell, row, revision = cells.get(state.cell), ledger.rows.get(state.cell), state.revision
            trial = cell is not None and fingerprints.of(cell, revision, trial=True) == state.fingerprint
            latest_failure = state.reason and row and row.revision == revision and not trial
            if latest_failure or (revision, trial) in in_use or not stale(revision, trial):
                continue
            scope = Scope(fingerprints, revision, trial)
            current = cell is not None and scope.fingerprint(cell) == state.fingerprint
            if not current and _file_of(ledger, state) != campaign.file.name:
                continue  # another campaign in this folder made it
            checked_out = all(map(Path.exists, campaign.folder.checkouts_of(revision)))
            if cell and current and checked_out and has_passed(cell, state):
                try:
                    campaign.check_variables([cell])
                except BadInput:
                    continue  # it is not selected, and waits for a sweep that has its environment
                await self.clean_up(Work(cell, scope, state))
                if state.folder == Folder.CLEANING:
                    continue  # it failed, and the folder has until the next commit to be looked at
            if trial or not (cell and cell.spec.keep):
                self._trash.discard(path)
                for tree in campaign.folder.trees_of(revision).glob(f"{state.fingerprint}*"):
                    self._trash.discard(str(tree))

    def drop_checkouts(self, but: Collection[str]) -> None:
        """Remove the checkouts and trees of all revisions but these, and those of open attempts."""
        folder = self._campaign.folder
        revisions = {*but, *(attempt.revision for attempt in self._ledger.open_attempts())}
        wanted = folder.checkouts_of(*revisions).union(map(folder.trees_of, revisions))
        for checkout in (*folder.checkouts.glob("*"), *folder.trees.glob("*")):
            if checkout.with_suffix("") not in wanted:
                self._trash.discard(str(checkout))
