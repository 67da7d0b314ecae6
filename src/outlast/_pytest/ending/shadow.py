"""The file system as a rehearsal sees it: its changes go to a shadow, and it sees them there.

Other workers go on changing the real files meanwhile. So the answers that the rehearsal got are kept, and a control
that runs later is given the same ones.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from outlast._pytest.ending.journal import Ending, Journal, Removal, Wrote, shadow_of
from outlast._pytest.ending.stand_ins import CannotGoOn

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_COPIED = 16 << 20  # bytes of a file that is only read or added to


class Shadow:
    """A rehearsal's view of the files. Its paths are absolute, with no link but perhaps in their last part."""

    def __init__(self, journal: Journal, run_began: float, original: Ending | None) -> None:
        """`original` is the rehearsal that this one is the control for."""
        self.seen: dict[tuple[str, str], Any] = {}
        self.at_exit = False
        self._journal, self._run_began, self._original = journal, run_began, original
        self._made: dict[str, int | None] = {}  # with `Wrote.appended_at`
        self._removed: set[str] = set()
        if original and original.circumstances:
            self.seen = original.circumstances.seen

    def is_exempt(self, path: str) -> bool:
        """Whether the path is always the real one, as cached bytecode and the run's own scratch folder are."""
        folders = ("/proc/", "/sys/", f"{self._journal.folder.parent}/")
        return path == os.devnull or path.startswith(folders) or "/__pycache__" in path

    def made(self, path: str) -> Path | None:
        """The shadow of a file or folder that the rehearsal has made or changed."""
        return shadow_of(self._journal.folder, path) if path in self._made else None

    # Reading

    def stat(self, path: str, follow: bool = True) -> os.stat_result:
        if shadow := self.made(path):
            return shadow.stat()
        status: os.stat_result = self._ask(path, os.stat if follow else os.lstat)
        return status

    def exists(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.stat(path, follow=False))
        return False

    def listdir(self, path: str) -> list[str]:
        names = [] if path in self._made else self._ask(path, os.listdir)
        kept = [name for name in names if str(Path(path, name)) not in self._removed]
        shadow = shadow_of(self._journal.folder, path)
        new = [each.name for each in shadow.iterdir()] if shadow.is_dir() else []
        return list(dict.fromkeys([*kept, *(name for name in new if str(Path(path, name)) in self._made)]))

    def _ask(self, path: str, question: Callable[[str], Any]) -> Any:
        if self._removed and not self._removed.isdisjoint(map(str, (path, *Path(path).parents))):
            raise _error(errno.ENOENT, path)
        key = (question.__name__, path)
        if key not in self.seen:
            try:
                self.seen[key] = question(path)
            except OSError as error:
                self.seen[key] = error.errno
        if isinstance(self.seen[key], int):
            raise _error(self.seen[key], path)
        return self.seen[key]

    def _source(self, path: str) -> Path:
        """Where the contents are that the rehearsal is to find in this file."""
        if shadow := self.made(path):
            return shadow
        status = self.stat(path)
        copy = Path(f"{(self._original or self._journal).folder}/seen{path}")
        is_new = stat.S_ISREG(status.st_mode) and status.st_mtime >= self._run_began
        if is_new and status.st_size <= _MOST_COPIED and not self._original and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        return copy if copy.is_file() else Path(path)

    # Changing

    def open(self, path: str, flags: int) -> Path:
        """Return the file that is to be opened in this one's place, with these flags."""
        if not flags & _WRITING:
            return self._source(path)
        status = None
        if self.exists(path) or not flags & os.O_CREAT:
            status = self.stat(path)
            if flags & os.O_CREAT and flags & os.O_EXCL:
                raise _error(errno.EEXIST, path)
            if stat.S_ISFIFO(status.st_mode):
                return Path(os.devnull)
            if not stat.S_ISREG(status.st_mode):
                return self._source(path)  # a terminal, or the folder of an unnamed file
        appends = bool(flags & os.O_APPEND) and not flags & os.O_TRUNC
        if path in self._made:
            return self._add(path, self._made[path] if appends else None)
        if status is None or flags & os.O_TRUNC:
            return self._add(path, 0 if appends else None)
        if appends and status.st_size > _MOST_COPIED:
            return self.continue_file(path, status.st_size)
        source = self._source(path)
        shadow = self._add(path, source.stat().st_size if appends else None)
        shutil.copyfile(source, shadow)
        return shadow

    def continue_file(self, path: str, size: int) -> Path:
        """A shadow that is only to be added to. It has a hole where the real file has its contents."""
        if shadow := self.made(path):
            return shadow
        shadow = self._add(path, size)
        with shadow.open("wb") as file:
            file.truncate(size)
        return shadow

    def mkdir(self, path: str) -> None:
        if self.exists(path):
            raise _error(errno.EEXIST, path)
        self._add(path, None).mkdir(exist_ok=True)

    def remove(self, path: str) -> None:
        """Make a path vanish for the rehearsal, with all that is below it."""
        self.stat(path, follow=False)
        if os.path.lexists(path):
            self._journal.add(Removal(path))
        self._removed.add(path)
        self._made.pop(path, None)
        shadow = shadow_of(self._journal.folder, path)
        if shadow.is_dir():
            self._made = {each: at for each, at in self._made.items() if not each.startswith(f"{path}/")}
            shutil.rmtree(shadow)
        shadow.unlink(missing_ok=True)

    def rename(self, source: str, target: str) -> None:
        if source == target:
            return
        if stat.S_ISDIR(self.stat(source).st_mode):
            if source not in self._made:
                raise CannotGoOn  # it may be of any size
            self._add(target, None).mkdir(exist_ok=True)
            for name in self.listdir(source):
                self.rename(f"{source}/{name}", f"{target}/{name}")
        elif shadow := self.made(source):
            os.link(shadow, spare := shadow.with_name(f"{shadow.name}.renamed"))  # it may still be open
            spare.replace(self._add(target, None))
        else:
            shutil.copyfile(self._source(source), self._add(target, None))
        self.remove(source)

    def _add(self, path: str, appended_at: int | None) -> Path:
        self.stat(str(Path(path).parent))
        shadow = shadow_of(self._journal.folder, path)
        shadow.parent.mkdir(parents=True, exist_ok=True)
        self._made[path] = appended_at
        self._journal.add(Wrote(path, appended_at, self.at_exit))
        return shadow


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Entry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)  # noqa: PTH118
        self._path = os.path.join(f"/proc/self/fd/{folder}", name) if isinstance(folder, int) else self.path  # noqa: PTH118

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._path, follow_symlinks=follow_symlinks)  # noqa: PTH116

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except OSError:
            return False


class Listing:
    """Stands in for what `os.scandir` returns."""

    def __init__(self, folder: Any, names: list[Any]) -> None:
        self._entries: Iterator[Entry] = (Entry(folder, name) for name in names)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
