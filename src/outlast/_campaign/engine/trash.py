"""Getting rid of folders without waiting for it."""

# ruff: noqa: PTH101, PTH104, PTH106, PTH112 (see StateFolder)

import os
import uuid
from pathlib import Path

from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.supervisor.folders import remove
from outlast._campaign.waiting import TaskSet


class Trash:
    def __init__(self, folder: Path, tasks: Tasks, supervisors: Supervisors) -> None:
        self._folder = folder
        self._tasks = tasks
        self._supervisors = supervisors
        self.removals = TaskSet()
        for leftover in folder.glob("*"):
            self.removals.track(tasks.spawn(self._remove(str(leftover))))

    def discard(self, path: str) -> None:
        """Remove a folder. Its path is free at once, and what it held goes in the background."""
        try:
            os.rmdir(path)
        except FileNotFoundError:
            pass
        except OSError:
            self._folder.mkdir(exist_ok=True)
            if os.path.isdir(path) and not os.access(path, os.W_OK):
                os.chmod(path, 0o700)  # moving a folder writes to it
            os.rename(path, moved := f"{self._folder}/{uuid.uuid4().hex}")
            if not self._tasks.stopping:  # or else the next runner empties the trash
                self.removals.track(self._tasks.spawn(self._remove(moved)))

    async def _remove(self, path: str) -> None:
        try:
            await self._supervisors.call(remove, path)
        except OSError as error:
            self._supervisors.warn(f"could not remove {path}: {error.strerror}")
