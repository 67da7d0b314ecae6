"""Whether anything has changed since a run was cut short. A *stamp* is a short text that changes with its subject.

This is coarser than `--outlast-affected`: any change below rootdir counts, unless the run has made it itself.
"""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pytest

from outlast._pytest.common.descriptors import loaded_code
from outlast._pytest.engine.model import Test
from outlast._pytest.inputs import facts
from outlast._pytest.inputs.file_uses import FILE_USES, SOUGHT, WRITTEN, logs, read_journal
from outlast._pytest.inputs.paths import status_of
from outlast._pytest.inputs.project import TooManyFiles, is_a_folder
from outlast._pytest.main.history.texts import storable

_BEGAN = "the run's start"
_PRESENT = "present: "  # before the stamp of a file that merely was there
_MOST_READ = 16 << 20  # bytes
_HEAD = 64 << 10  # bytes of a compiled library, which hold its build id
_JOURNALS_LAST = 90 * 86400


class Stamps:
    def __init__(self, config: pytest.Config, tests: Sequence[Test], began: float, is_thorough: bool) -> None:
        """If `is_thorough`, every file below rootdir gets a stamp, so that a fresh checkout can resume."""
        self._config, self._tests, self._began, self._is_thorough = config, tests, began, is_thorough
        self._uses = config.stash[FILE_USES]
        self._project = self._uses.project
        self._stamped: set[str] = set()
        self._at_start_up = self._uses.take_new()

    # The journal of what the run writes

    def name_journal(self, folder: Path, arguments: str) -> None:
        self._uses.journal = self._uses.journal or str(folder / f"written-{facts.digest_of(arguments)}")

    def begin_journal(self, is_resumed: bool) -> None:
        if self._uses.journal is None or self._uses.has_watchers_journal:
            return
        journal = Path(self._uses.journal)
        for old in journal.parent.glob("written-*"):
            with contextlib.suppress(FileNotFoundError):
                if old.stat().st_mtime < time.time() - _JOURNALS_LAST:
                    old.unlink()
        journal.open("a" if is_resumed else "w").close()
        self._uses.begin_journal(str(journal))
        for path in logs():
            self._uses.note_written(path)

    def drop_journal(self) -> None:
        if self._uses.journal and not self._uses.has_watchers_journal:
            Path(self._uses.journal).unlink(missing_ok=True)

    def _journal(self, kind: str) -> set[str]:
        return read_journal(Path(self._uses.journal or ""), kind, self._project)

    # Stamping

    def first(self) -> list[tuple[str, str]]:
        # Doctests and plugins' own formats are no modules.
        files = [*self._at_start_up, *map(str, {test.item.path for test in self._tests}), *loaded_code()]
        files += [str(self._config.inipath)] if self._config.inipath else []
        stamps = [(_BEGAN, str(self._began)), *self._general().items(), *self.of_files(files)]
        if self._is_thorough:
            with contextlib.suppress(TooManyFiles):  # a resumed run says so
                others = (path for path in self._files() if path not in self._stamped)
                stamps += [(_PRESENT + storable(path), _stamp(path, self._began)) for path in others]
        return stamps

    def of_files(self, files: Iterable[str]) -> list[tuple[str, str]]:
        new = set(files) - self._stamped
        self._stamped |= new
        return [(storable(file), _stamp(file, self._began)) for file in new]

    def _general(self) -> dict[str, str]:
        config = self._config
        variables = facts.Variables(
            self._project, config.getini("outlast_ignore_variables"), self._uses.environment
        )
        modules = sorted({file for file in self._at_start_up if file.endswith(".py")})
        general = {
            "the list of collected tests": facts.digest_of(sorted(test.key for test in self._tests)),
            "the choice of configuration file": ascii((config.inipath, config.invocation_params.dir)),
            **facts.of_the_run(config, self._project, variables),
            "the set of files that the suite imports": facts.digest_of(modules),
        }
        return {storable(subject): stamp for subject, stamp in general.items()}

    def _files(self) -> Iterator[str]:
        return (entry.path for entry in self._project.walk() if not is_a_folder(entry))

    # Comparing

    def change(self, stamps: Mapping[str, str]) -> str | None:
        """The first thing that has changed since a run had these stamps. Raises `TooManyFiles`."""
        if _BEGAN not in stamps:
            return "outlast's version"  # earlier releases did not record it
        own = self._journal(WRITTEN) | logs()
        files = {subject: stamp for subject, stamp in stamps.items() if subject.startswith("/")}
        present = {each.removeprefix(_PRESENT): stamps[each] for each in stamps if each.startswith(_PRESENT)}
        for path, stamp in files.items():
            if path not in own and stamp != _stamp(path):
                return self._project.name(path)
        general = self._general()
        earlier = [each for each in stamps if not each.startswith(("/", _PRESENT, _BEGAN))]
        for subject in (*general, *earlier):
            if general.get(subject) != stamps.get(subject):
                return subject
        found = self._changed_unseen(float(stamps[_BEGAN]), files | present, own)
        # A file that only an unfinished test has looked for is not missed by the finished ones.
        gone = (each for each in present.keys() - own - self._journal(SOUGHT) if not os.path.lexists(each))
        found = found or min(gone, default=None)
        return found and self._project.name(found)

    def _changed_unseen(self, began: float, stamps: Mapping[str, str], own: set[str]) -> str | None:
        """A file that is new or edited. A child process or native code may have read it, or looked for it."""
        for path in self._files():
            status = status_of(path)
            is_touched = status and status.st_ctime >= began and path not in own
            if is_touched and stamps.get(storable(path)) != _stamp(path):
                return path
        return None


def _stamp(file: str, read_from: float = float("inf")) -> str:
    if (status := status_of(file)) is None:
        return "missing"
    if not stat.S_ISREG(status.st_mode):
        return "no file"
    is_library = ".so" in Path(file).suffixes
    if status.st_mtime > read_from and not is_library:  # the suite may build one as it starts
        return "perhaps edited after it was read"
    if status.st_size > _MOST_READ and not is_library:
        return f"{status.st_size} {status.st_mtime_ns}"
    try:
        # By content, so that a fresh checkout of the same commit can resume.
        with Path(file).open("rb") as stream:
            return f"{status.st_size} {hashlib.sha256(stream.read(_HEAD if is_library else -1)).hexdigest()}"
    except OSError:
        return "unreadable"
