"""Keeping the files that a repeated set-up removes, since it takes this run's results for the last run's.

A plain run starts up and sets each fixture up once. What that first set-up removes stays removed, and so do the files
that any set-up makes for its own use, such as a lock.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from outlast._pytest.ipc.claims import digest
from outlast._pytest.ipc.messages import Role, WorkerSpec
from outlast._system.unpatched import real

_MOST_COPIED = 256 << 20  # bytes, where the scratch folder is on another file system
_MOST_COMPARED = 1 << 16  # bytes
_TESTS_BEGUN = "tests-begun"


@dataclass
class _SetUp:
    is_a_repeat: bool
    made: set[str] = field(default_factory=set)  # files and folders


class Removals:
    """A worker's part. Paths are absolute."""

    def __init__(self, scratch: Path, spec: WorkerSpec) -> None:
        self._scratch, self.spec = scratch, spec
        self._set_ups: list[_SetUp] = []  # one within another
        self._kept: dict[str, Path] = {}

    def begin_set_up(self, name: str) -> None:
        is_first = _mark(self._scratch / f"set-up-{digest(name)}")
        self._set_ups.append(_SetUp(not is_first or self.spec.role is Role.EXPERIMENT))

    def end_set_up(self) -> None:
        self._set_ups.pop()

    def begin_tests(self) -> None:
        self.end_set_up()
        _mark(self._scratch / _TESTS_BEGUN)

    def before_creation(self, path: str) -> None:
        if self._set_ups and not real.access(path, os.F_OK):
            self._set_ups[-1].made.add(path.rstrip("/"))

    @property
    def can_matter(self) -> bool:
        """Whether a removal can, at this moment."""
        return bool(self._set_ups or self._kept)

    def before_removal(self, path: str, is_only_set_up: Callable[[str], bool]) -> None:
        if not self._set_ups:
            if kept := self._kept.pop(path, None):  # a plain run would not have left it either
                kept.unlink()
            return
        if self._is_own(path) or real.stat(path).st_mtime < self.spec.run_began:
            return
        is_a_repeat = self._set_ups[-1].is_a_repeat
        if is_a_repeat:
            self._keep(path)
        # Native code and children make files unheard, and a repeat makes the same one as the first set-up.
        if not is_a_repeat or not real.access(self._scratch / _TESTS_BEGUN, os.F_OK) or is_only_set_up(path):
            _mark(_mark_of_litter(self._scratch, path, path))

    def _is_own(self, path: str) -> bool:
        while path and not any(path in each.made for each in self._set_ups):
            path = path.rpartition("/")[0]
        return bool(path)

    def _keep(self, path: str) -> None:
        """A link also gets what other workers have yet to write to the file."""
        kept = self._kept[path] = Path(f"{self._scratch}/removed/{self.spec.label}{path}")
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            kept.hardlink_to(path)
        except OSError:
            if real.stat(path).st_size <= _MOST_COPIED and not kept.exists():
                shutil.copy2(path, kept)


def removed(scratch: Path) -> Iterator[tuple[str, str, Path]]:
    """Yield each kept file's path, the worker that removed it, and where it is kept."""
    for worker in sorted((scratch / "removed").glob("*")):
        for kept in filter(Path.is_file, worker.rglob("*")):
            path = f"/{kept.relative_to(worker)}"
            if not _mark_of_litter(scratch, path, str(kept)).exists():
                yield path, worker.name, kept


def _mark_of_litter(scratch: Path, path: str, copy: str) -> Path:
    """The mark that the file at `path` holds no results, for as long as it has the contents that `copy` has now."""
    start = b""
    with contextlib.suppress(OSError):
        file = real.open(copy, os.O_RDONLY | os.O_NONBLOCK)  # it may be a named pipe
        try:
            start = b"%d %b" % (real.fstat(file).st_size, real.pread(file, _MOST_COMPARED, 0))
        finally:
            real.close(file)
    return scratch / f"litter-{digest(path)}-{digest(start)}"


def _mark(file: Path) -> bool:
    """Make an empty file. Returns False if it was there already, or cannot be made."""
    try:
        real.close(real.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except OSError:
        return False
    return True
