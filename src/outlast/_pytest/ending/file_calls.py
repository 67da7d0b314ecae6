"""The standard library's functions for files, as they act on a rehearsal's shadow."""
# ruff: noqa: PTH118, PTH208

import errno
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

from outlast._pytest.ending.journal import Ending, Removal
from outlast._pytest.ending.shadow import Listing, Shadow
from outlast._pytest.ending.stand_ins import Function, StandIns
from outlast._system.unpatched import real


class FileCalls:
    """Each method takes the arguments of the function that it stands in for."""

    shadow: Shadow

    def __init__(self, stand_ins: StandIns) -> None:
        self._stand_ins = stand_ins
        # If set, all is real but the removal of what the main process will remove, as this rehearsal of its end shows.
        self.only_those_of: Ending | None = None
        self.discards_writes = False  # even then

    def replacements(self) -> dict[Function, Function]:
        found: dict[Function, Function] = {
            io.open: self._open_file,
            os.open: self._open,
            real.stat: self._stat,
            real.lstat: functools.partial(self._stat, follow_symlinks=False),
            real.access: self._access,
            os.listdir: self._listdir,
            os.scandir: self._scandir,
            os.mkdir: self._mkdir,
            os.truncate: self._truncate,
        }
        for function in (os.remove, os.unlink, os.rmdir):
            found[function] = functools.partial(self._remove, function)
        found[shutil.rmtree] = self._remove_tree
        for move in (os.rename, os.replace):
            found[move] = functools.partial(self._rename, move)
        for name in ("chmod", "chown", "utime", "setxattr", "listxattr"):
            if hasattr(os, name):
                found[getattr(os, name)] = functools.partial(self._use_attributes, getattr(os, name))
        for make in (os.link, os.symlink, os.mkfifo):
            found[make] = functools.partial(self._leave_to_main, make)
        if sqlite := sys.modules.get("sqlite3"):
            found[sqlite.connect] = functools.partial(self._open_database, sqlite.connect)
        return found

    def locate(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> str | None:
        """The path as the shadow knows it, or None if the call is to go to the real file system."""
        if isinstance(path, int) or (self.only_those_of and not self.discards_writes):
            return None
        located = _absolute(path, dir_fd, follow)
        return None if self.shadow.is_exempt(located) else located

    def _open_file(self, file: Any, *arguments: Any, opener: Any = None, **keywords: Any) -> Any:
        if opener:
            opener = functools.partial(self._stand_ins.call_back, opener)
        else:
            opener = functools.partial(self._open, mode=0o666)
        return io.open(file, *arguments, **keywords | {"opener": opener})  # noqa: UP020

    def _open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if located := self.locate(path, dir_fd, follow=True):
            return os.open(self.shadow.open(located, flags), flags, mode)
        return os.open(path, flags, mode, dir_fd=dir_fd)

    def _open_database(self, connect: Function, database: Any, *arguments: Any, **keywords: Any) -> Any:
        name, options = os.fsdecode(database), ""
        if keywords.get("uri") and name.startswith("file:"):
            name, _, options = name.removeprefix("file:").partition("?")
        if (
            name not in ("", ":memory:")
            and "memory" not in options
            and (path := self.locate(name, follow=True))
        ):
            database = self.shadow.open(path, os.O_RDWR | os.O_CREAT)
        return connect(database, *arguments, **keywords)

    def _stat(self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
        if located := self.locate(path, dir_fd, follow_symlinks):
            return self.shadow.stat(located, follow_symlinks)
        return os.stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

    def _access(self, path: Any, mode: int, **keywords: Any) -> bool:
        if located := self.locate(path, keywords.get("dir_fd")):
            return self.shadow.exists(located) and os.access(self.shadow.made(located) or located, mode)
        return os.access(path, mode, **keywords)

    def _listdir(self, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        if not (located := self.locate(path, follow=True)):
            return os.listdir(path)
        names = self.shadow.listdir(located)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def _scandir(self, path: Any = None) -> Listing:
        path = "." if path is None else path
        return Listing(path, self._listdir(path))

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        if located := self.locate(path, dir_fd):
            self.shadow.mkdir(located)
        else:
            os.mkdir(path, mode, dir_fd=dir_fd)

    def _truncate(self, path: Any, length: int) -> None:
        located = self.locate(path, follow=True)
        os.truncate(self.shadow.open(located, os.O_WRONLY) if located else path, length)

    def _remove(self, remove: Callable[..., None], path: Any, *, dir_fd: int | None = None) -> None:
        located = self.locate(path, dir_fd)
        if located and remove.__name__ == "rmdir" and self.shadow.listdir(located):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if not self.withhold_removal(path, dir_fd):
            remove(path, dir_fd=dir_fd)

    def _remove_tree(self, path: Any, ignore_errors: bool = False, *arguments: Any, **keywords: Any) -> None:
        try:
            if not self.withhold_removal(path, keywords.get("dir_fd")):
                shutil.rmtree(path, ignore_errors, *arguments, **keywords)
        except OSError:
            if not (ignore_errors or any(arguments) or keywords.get("onerror") or keywords.get("onexc")):
                raise

    def withhold_removal(self, path: Any, dir_fd: int | None) -> bool:
        """Remove a path in the shadow only. Returns False, and does nothing, if the removal is to be real."""
        if self.only_those_of and not self.shadow.made(named := _absolute(path, dir_fd, follow=False)):
            return self.only_those_of.includes(Removal(named))
        if located := self.locate(path, dir_fd):
            self.shadow.remove(located)
        return bool(located)

    def _rename(self, move: Callable[..., None], src: Any, dst: Any, **folders: Any) -> None:
        if target := self.locate(dst, folders.get("dst_dir_fd")):
            self.shadow.rename(_absolute(src, folders.get("src_dir_fd"), follow=False), target)
        else:
            move(src, dst, **folders)

    def _use_attributes(self, function: Function, path: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (located := self.locate(path, keywords.get("dir_fd"))):
            return function(path, *arguments, **keywords)
        shadow = self.shadow.made(located)
        return function(shadow, *arguments, **keywords) if shadow else []

    def _leave_to_main(self, make: Function, *arguments: Any, **keywords: Any) -> None:
        """Skip the making of a link or a pipe, which holds nothing that the tests have gathered."""
        if self.only_those_of:
            make(*arguments, **keywords)


def _absolute(path: Any, dir_fd: int | None, follow: bool) -> str:
    name = os.fsdecode(path)
    if not name:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if dir_fd is not None:
        name = os.path.join(f"/proc/self/fd/{dir_fd}", name)
    folder, last = os.path.split(name)
    if name.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")) and dir_fd is None:
        return f"/proc/self/root{name}"  # these name a descriptor, whatever file is behind it
    if follow or last in ("", ".", ".."):
        return os.path.realpath(name)
    return os.path.join(os.path.realpath(folder), last)
