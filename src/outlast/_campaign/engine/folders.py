"""Each work's folders: its scratch folder, its attempts' own, and its tree, which is its copy of the checkouts.

Trees keep cells that build in the source from mixing. A cell starts from the trees of the cells that it needs, and so
finds what those built there. When a cell is done, its tree goes to the next cell that starts from the same ones, and
only what differs is copied again. So there are about as many trees as cells in progress, and most cells cost one look
at each file.
"""

# ruff: noqa: PTH102, PTH103 (see StateFolder)

import contextlib
import os
import uuid
from collections import deque
from pathlib import Path

from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.engine.trash import Trash
from outlast._campaign.engine.work import Work
from outlast._campaign.supervisor.folders import mirror
from outlast._ledger.campaign.rows import Attempt, commits_of

_WHOLE = "whole"  # a file that is written once the copy is complete
_MOST_SPARES = 8


class Folders:
    def __init__(self, campaign: Campaign, trash: Trash, supervisors: Supervisors) -> None:
        self._folder, self._trash, self._supervisors = campaign.folder, trash, supervisors
        self._spares: deque[tuple[list[Path], Path]] = deque()  # each with the trees that it started from
        for leftover in self._folder.trees.glob("*/*.spare"):  # of a runner that was stopped
            trash.discard(str(leftover))

    def make(self, work: Work, attempt: Attempt, *, afresh: bool) -> None:
        """Make the attempt's own folders and the scratch folder, which is emptied if it is to start `afresh`."""
        own = self._folder.output(attempt.id), self._folder.temporary(attempt.id)
        for path, must_be_empty in ((self.stage(work), afresh), *((path, False) for path in own)):
            try:
                os.mkdir(path)
            except FileNotFoundError:
                os.makedirs(path)
            except FileExistsError:
                if must_be_empty:
                    self._trash.discard(path)
                    os.mkdir(path)

    def stage(self, work: Work) -> str:
        return self._folder.stage(work.cell.job, work.state.fingerprint)

    def drop_stage(self, work: Work) -> None:
        self._trash.discard(self.stage(work))

    def drop_temporary(self, attempt: Attempt) -> None:
        if attempt.outcome != "running":  # or else its job goes on
            with contextlib.suppress(OSError):  # as on a full disk; `prune` removes it
                self._trash.discard(self._folder.temporary(attempt.id))

    async def provide_tree(self, work: Work, *, afresh: bool) -> None:
        """Give the work its tree. Unless it is to start `afresh`, one that it has is left as it is."""
        revision, tree = work.scope.revision, self._tree(work)
        if not revision or (not afresh and (tree / _WHOLE).exists()):
            return
        bases = self._bases(work)
        if not tree.exists():
            self._take_spare(bases, tree)
        copies = {}
        for name, commit in commits_of(revision).items():
            built = [self._folder.in_tree(base, name) for base in bases if (base / _WHOLE).exists()]
            copies[self._folder.in_tree(tree, name)] = built or [self._folder.checkout(name, commit)]
        await self._copy(tree, copies)

    async def rewind(self, work: Work) -> None:
        """Put a bisected cell's scratch folder and tree back as its build left them, without building again."""
        tree, stage = self._tree(work), Path(self.stage(work))
        folders = [stage, *(self._folder.in_tree(tree, name) for name in commits_of(work.scope.revision))]
        saved = {folder: self._as_built(work) / folder.name for folder in folders}
        if (self._as_built(work) / _WHOLE).exists():
            await self._copy(self._as_built(work), {folder: [copy] for folder, copy in saved.items()})
        else:
            await self._copy(self._as_built(work), {copy: [folder] for folder, copy in saved.items()})

    def forget_build(self, work: Work) -> None:
        if work.scope.trial:
            self._trash.discard(str(self._as_built(work)))

    def release_tree(self, work: Work) -> None:
        """Keep the work's tree as a spare, for the next cell that starts from the same trees."""
        if work.scope.revision:
            self.forget_build(work)
            tree = self._tree(work)
            with contextlib.suppress(FileNotFoundError):
                spare = tree.rename(tree.with_name(f"{uuid.uuid4().hex}.spare"))
                self._spares.append((self._bases(work), spare))
            self.drop_spares(but=_MOST_SPARES)

    def drop_spares(self, but: int = 0) -> None:
        while len(self._spares) > but:
            self._trash.discard(str(self._spares.popleft()[1]))

    def _tree(self, work: Work) -> Path:
        return self._folder.tree(work.scope.revision, work.state.fingerprint)

    def _as_built(self, work: Work) -> Path:
        return self._tree(work).with_suffix(".built")

    def _bases(self, work: Work) -> list[Path]:
        """The trees of its needs. Where it needs several cells of one job, there is no telling whose it wants."""
        needs = [group.cells[0] for group in work.cell.needs if len(group.cells) == 1]
        fingerprints = [work.scope.fingerprint(need) for need in needs if not need.is_lister]
        return [self._folder.tree(work.scope.revision, each) for each in fingerprints]

    def _take_spare(self, bases: list[Path], tree: Path) -> None:
        for spare in self._spares:
            if spare[0] == bases and spare[1].parent == tree.parent:
                self._spares.remove(spare)
                with contextlib.suppress(FileNotFoundError):  # its revision was dropped, and has come back
                    spare[1].rename(tree)
                return

    async def _copy(self, home: Path, copies: dict[Path, list[Path]]) -> None:
        """Mirror each target from its sources, and then mark `home` as whole."""
        mark, copied_at = home / _WHOLE, 0
        home.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            copied_at = mark.stat().st_ctime_ns
            if any(target.is_relative_to(home) for target in copies):
                mark.unlink()
        for target, sources in copies.items():
            await self._supervisors.call(mirror, list(map(str, sources)), str(target), copied_at)
        mark.touch()
