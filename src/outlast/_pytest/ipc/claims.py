"""Which process last emptied each of the suite's files, and the names under which earlier contents are kept."""

import contextlib
import fcntl
import hashlib
import os
import pickle
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outlast._system.unpatched import real

START_UP, TEST, CLOSING = "start-up", "a test", "the session's end"  # who opens a file, besides fixtures
_ALIAS = re.compile(r"gw1\d{4}")
_FIRST_ALIAS = 10_000  # no run has a slot of this number


class Claim(NamedTuple):
    path: str
    worker: str  # its label
    pid: int
    opener: str  # start-up, a fixture, a test, or the session's end
    saves: bool = False  # the opener comes after tests, so it writes what they have gathered
    size_before: int = 0  # the file's, as it was claimed
    # Its size and time when the opener had returned, or a test added to it
    stamp: tuple[int, int] | None = None
    is_open: bool = False  # still, after that
    is_shared: bool = False  # another process may have it open too
    kept: tuple[str, ...] = ()  # the shares that hold its earlier contents


@dataclass
class Held:
    claim: Claim | None


class Claims:
    """A small file for each claim, in the run's scratch folder."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def _file(self, kind: str, path: str) -> Path:
        return self._scratch / f"{kind}-{digest(path)}"

    @contextlib.contextmanager
    def locked(self, path: str) -> Iterator[Held]:
        """Lock and yield the claim on this path, which the caller may replace."""
        file = real.open(self._file("claim", path), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            data = real.pread(file, real.fstat(file).st_size, 0)
            held = Held(pickle.loads(data) if data else None)
            yield held
            real.write(file, pickle.dumps(held.claim))
        finally:
            real.close(file)

    def has(self, path: str) -> bool:
        return real.access(self._file("claim", path), os.F_OK)

    def all(self) -> list[Claim]:
        contents = (file.read_bytes() for file in self._scratch.glob("claim-*"))
        return [claim for data in contents if data and (claim := pickle.loads(data))]

    def back_up(self, path: str) -> None:
        """Copy a file that the run has claimed, before an experiment first writes to it."""
        if self.has(path):
            with self.locked(path):
                if not self._file("backup", path).exists() and Path(path).is_file():
                    shutil.copyfile(path, self._file("backup", path))

    def restore(self) -> None:
        """After experiments: undo what they have written."""
        for claim in self.all():
            with contextlib.suppress(OSError):  # it has no backup
                shutil.copyfile(self._file("backup", claim.path), claim.path)
                self._file("backup", claim.path).unlink()


def digest(name: str | bytes) -> str:
    """Stands for any name or path in the name of a scratch file."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()


def share_of(path: str, worker: str) -> str:
    """Where one worker's version of a file is kept. No pattern for the file's own suffix matches it."""
    return f"{path}.outlast-{worker}"


class Aliases:
    """Makes other paths for a file that is named by a worker, with the name of a worker that does not exist."""

    def __init__(self, project: Path) -> None:
        """A name within the path of the `project` itself is no worker's."""
        self._project = project
        self._listings: dict[Path, list[str]] = {}

    def has_name(self, path: str, name: str) -> bool:
        return self._around_name(path, name) is not None

    def reserve(self, path: str, name: str) -> Path:
        """Make an empty file at a free alias. Workers of other names may be choosing among the same ones."""
        before, after = self._around_name(path, name) or ("", "")
        number = _FIRST_ALIAS
        while True:
            alias = Path(f"{before}gw{number}{after}")
            alias.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                alias.touch(exist_ok=False)
                return alias
            number += 1

    def leftovers(self, path: str) -> list[Path]:
        """The shares and aliases that this file has, from any run."""
        names = self._marked_names(Path(path).parent)
        found = [
            Path(path).with_name(name) for name in names if name.startswith(share_of(Path(path).name, ""))
        ]
        if around := self._around_name(path, r"gw\d+"):
            numbers = set(_ALIAS.findall(" ".join(self._marked_names(Path(f"{around[0]}gw").parent))))
            found += filter(Path.exists, (Path(f"{around[0]}{alias}{around[1]}") for alias in numbers))
        return found

    def _marked_names(self, folder: Path) -> list[str]:
        """The names in a folder that may be shares or aliases. It is listed once, however many files it has."""
        if folder not in self._listings:
            self._listings[folder] = []
            with contextlib.suppress(OSError):
                names = (each.name for each in folder.iterdir())
                self._listings[folder] = [
                    name for name in names if share_of("", "") in name or _ALIAS.search(name)
                ]
        return self._listings[folder]

    def _around_name(self, path: str, name: str) -> tuple[str, str] | None:
        common = len(os.path.commonpath([path, self._project]))
        found = re.fullmatch(rf"(.{{{common},}}){name}(?!\d)(.*)", path, re.DOTALL)
        return (found[1], found[2]) if found else None
