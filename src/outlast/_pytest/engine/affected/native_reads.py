"""Which files below rootdir native code and child processes have read.

The kernel says that a file was opened, but not by whom. If that happened more often than Python's audit events
account for, every worker that was alive at the time is taken to have read it.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping

from outlast._pytest.inputs import inotify
from outlast._pytest.inputs.project import Project, source_of
from outlast._system.unpatched import real

LOST = ""  # among the paths, where the kernel has dropped events
Opened = dict[str, bool]  # by path, whether it was opened only to be read


class NativeReads:
    def __init__(self, project: Project) -> None:
        """Raises `CannotWatch` or `TooManyFiles`."""
        self._project, self._inotify, self._pid = project, inotify.Inotify(project), os.getpid()
        self.tree = self._inotify.tree
        self.close = self._inotify.close
        self._unexplained: Counter[str] = Counter()
        self._windows: dict[int, Opened] = {}
        self._this_round: Opened = {}
        self._last_round: Opened = {}

    def open_window(self, key: int) -> None:
        """Begin to gather what is opened. A worker starts up to a round before the event that tells of it."""
        self._windows[key] = self._last_round | self._this_round

    def close_window(self, key: int) -> Opened:
        self.look()
        return self._windows.pop(key, {})

    def next_round(self) -> None:
        self._last_round, self._this_round = self._this_round, {}
        self.look()

    def forget(self) -> None:
        """Drop all that has happened so far."""
        self.look()
        self._unexplained.clear()
        self._last_round, self._this_round = {}, {}

    def look(self) -> None:
        if real.getpid() != self._pid:  # a fork would take the events away
            return
        for path, mask in self._inotify.events():
            if mask & inotify.OVERFLOWED:
                self._note(LOST, is_read=True, opens=1)
            elif not mask & inotify.OF_A_FOLDER:
                if not mask & inotify.CREATED:
                    self._note(path, bool(mask & inotify.CLOSED_UNWRITTEN), opens=bool(mask & inotify.OPENED))
            elif mask & inotify.CREATED and path.endswith("/__pycache__"):
                self._watch_bytecode(path)

    def _watch_bytecode(self, folder: str) -> None:
        """Watch a new folder of bytecode. What is in it already may have been read in the place of its source."""
        self._inotify.add(folder)
        with contextlib.suppress(OSError):
            for name in real.listdir(folder):
                self._note(f"{folder}/{name}", is_read=True, opens=1)

    def _note(self, path: str, is_read: bool, opens: int) -> None:
        self._unexplained[path] += opens
        for opened in (self._this_round, *self._windows.values()):
            opened[path] = is_read or opened.get(path, False)

    def explain(self, opens: Mapping[str, int]) -> None:
        """Account for the times that Python code has opened these files."""
        self._unexplained.subtract(opens)

    def unexplained(self, opened: Opened, has_children: bool) -> Opened:
        """Those of these files that something else has opened. Only a child can have run a Python file, or git."""
        found: Opened = {}
        for path, is_read in opened.items():
            file = source_of(path) or path
            can_matter = has_children or not (file.endswith(".py") or file == inotify.REPOSITORY)
            if can_matter and self._unexplained[path] > 0 and not self._project.is_ignored(file):
                found[file] = is_read or found.get(file, False)
        return found
