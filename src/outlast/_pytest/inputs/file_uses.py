"""Which files a process has loaded, read and written, so that a resumed run can tell whether one has changed.

Every run notes this, so it is cheap and changes nothing that the suite can see. Reads travel with each test's result.
Writes go to a journal at once, since a kill must not lose them.
"""

import contextlib
import os
import stat
import sys
from pathlib import Path
from types import CodeType
from typing import Any

import psutil
import pytest

from outlast._pytest.common import audit
from outlast._pytest.inputs.paths import NoPath, absolute, status_of
from outlast._pytest.inputs.project import Owner, Project, file_of
from outlast._system.unpatched import real

WRITTEN, SOUGHT = "w", "s"  # the first letter of a journal's entry
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class FileUses:
    def __init__(self, config: pytest.Config, project: Project, run_began: float) -> None:
        self.project, self._run_began = project, run_began
        self.environment = dict(os.environ)  # as pytest found it
        self.journal: str | None = None
        self.has_watchers_journal = False
        self._modules: set[str] = set()
        self._count = 0  # of the modules, when they were last looked at
        self._read: list[str] = []
        self._known: set[tuple[str, str]] = set()
        self._unwritten: list[str] | None = []  # entries, until the journal has been begun
        config.stash[FILE_USES] = self
        for stop in (
            audit.listen("exec", self._on_exec),
            audit.listen("open", self._on_open),
            audit.listen("os.rename", lambda old, new, *_: self._on_open(new, None, os.O_WRONLY)),
            audit.listen("sqlite3.connect", lambda file: self._on_open(file, None, os.O_RDWR)),
        ):
            config.add_cleanup(stop)

    def begin_journal(self, journal: str | None) -> None:
        self.journal, entries, self._unwritten = journal, self._unwritten, None
        for entry in entries or ():
            self._write(entry)

    def use_journal(self, journal: str) -> None:
        """Write to that of --outlast-watch, from the start."""
        self.has_watchers_journal = True
        self.begin_journal(journal)

    def hear_lookups(self) -> None:
        """Note from now on which files are looked for, too. The suite can tell that `os.stat` has been replaced."""
        from outlast._pytest.inputs import lookups

        def note(question: str, file: Any, frame: object) -> None:
            with contextlib.suppress(NoPath):
                if (path := absolute(file)).startswith(self.project.root) and self._is_new(SOUGHT, path):
                    self._read.append(path)
                    self._write(SOUGHT + self.project.name(path))

        lookups.listen(note)

    def note_written(self, path: str) -> None:
        if self._is_new(WRITTEN, path):
            self._write(WRITTEN + self.project.name(path))

    def skip_what_is_known(self) -> None:
        """In a worker: the main process knows what collection has used."""
        self._modules, self._count, self._read = set(sys.modules), len(sys.modules), []

    def take_new(self) -> list[str]:
        """The files that have been loaded or read since the last call. It is cheap if there are none."""
        if len(sys.modules) == self._count and not self._read:
            return []
        names = set(sys.modules) - self._modules
        self._modules |= names
        files, self._read, self._count = self._read, [], len(sys.modules)
        loaded = (file for file in map(file_of, names) if isinstance(file, str))
        return files + [
            file for file in loaded if self.project.owner(file) is Owner.PROJECT or file.endswith(".so")
        ]

    def _is_new(self, kind: str, path: str) -> bool:
        project = self.project
        if (kind, path) in self._known or project.is_ignored(path):
            return False
        if project.is_temporary(path) and not self._was_there_before(path):
            return False
        self._known.add((kind, path))
        return project.owner(path) is Owner.PROJECT

    def _was_there_before(self, path: str) -> bool:
        status = status_of(path)
        return status is not None and stat.S_ISREG(status.st_mode) and status.st_ctime < self._run_began

    def _on_exec(self, code: object) -> None:
        """Modules that `spec_from_file_location` loads, and those that are dropped, never show in `sys.modules`."""
        if type(code) is CodeType and code.co_name == "<module>" and code.co_filename.endswith(".py"):
            self._on_open(code.co_filename, None, os.O_RDONLY)

    def _on_open(self, file: Any, mode: object, flags: int) -> None:
        with contextlib.suppress(NoPath):
            path = absolute(file)
            if flags & _WRITES:
                self.note_written(path)
            elif self._is_new("read", path):
                self._read.append(path)

    def _write(self, entry: str) -> None:
        if self._unwritten is not None:
            self._unwritten.append(entry)
        elif self.journal:
            with contextlib.suppress(OSError, ValueError):  # it is on another machine, or the run has ended
                descriptor = real.open(self.journal, os.O_WRONLY | os.O_APPEND)
                try:
                    real.write(descriptor, entry.encode(errors="surrogateescape") + b"\0")
                finally:
                    real.close(descriptor)


FILE_USES = pytest.StashKey[FileUses]()


def read_journal(journal: Path, kind: str, project: Project) -> set[str]:
    """The paths of a journal's entries of one kind."""
    entries = []
    with contextlib.suppress(OSError):
        entries = journal.read_text("utf-8", "surrogateescape").split("\0")
    return {project.path(entry[1:]) for entry in entries if entry.startswith(kind)}


def logs() -> set[str]:
    """The files to which the output goes: of this process, and of `tee` and the others in its process group."""
    found, group = set(), os.getpgrp()
    for pid in (pid for pid in psutil.pids() if _group_of(pid) == group):
        with contextlib.suppress(psutil.Error, OSError):
            found |= {
                file.path for file in psutil.Process(pid).open_files() if getattr(file, "mode", "r") != "r"
            }
    return found


def _group_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getpgid(pid)
    return None
