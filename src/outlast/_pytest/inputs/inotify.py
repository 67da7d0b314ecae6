"""The kernel's word on which files below rootdir are opened, by any process and from any language."""
# ruff: noqa: PTH113

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from outlast._pytest.inputs import states
from outlast._pytest.inputs.project import Project, are_nested, is_a_folder, real_folder
from outlast._system.unpatched import real

CLOSED_UNWRITTEN, OPENED, CREATED, OVERFLOWED, OF_A_FOLDER = 0x10, 0x20, 0x100, 0x4000, 0x40000000
REPOSITORY = ".git"  # stands for the path of any of git's own files
_HEADER = struct.Struct("iIII")


class CannotWatch(Exception):
    pass


class Inotify:
    def __init__(self, project: Project) -> None:
        if sys.platform != "linux":
            raise CannotWatch("only Linux tells which files native code reads")
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._paths: dict[int, str] = {}
        self.tree: dict[str, str] = {}  # all that was below rootdir at first, with the kind of each
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise CannotWatch("inotify has no instance left; raise fs.inotify.max_user_instances")
        try:
            self._add_all(project)
        except BaseException:
            self.close()
            raise

    def _add_all(self, project: Project) -> None:
        root, real_root = Path(project.root), real_folder(project.root)
        entries = list(project.walk())  # first, or listing the folders would fill the kernel's queue
        self._need(str(root), f"{root}/__pycache__")
        for entry in entries:
            self.tree[project.name(entry.path)] = _kind(project, entry)
            if entry.is_symlink() and are_nested(real_folder(entry.path), real_root):
                continue
            if is_a_folder(entry):
                self._need(entry.path, f"{entry.path}/__pycache__")
            elif entry.is_symlink() and os.path.isfile(entry):
                self._need(entry.path)
        for folder in (root, *root.parents):
            if self.add(str(folder / REPOSITORY), name=REPOSITORY):
                break

    def _need(self, *paths: str) -> None:
        for each in paths:
            if not self.add(each) and ctypes.get_errno() == errno.ENOSPC:
                raise CannotWatch(
                    "inotify has no watch left; raise fs.inotify.max_user_watches, or list large folders in "
                    "outlast_ignore_paths"
                )

    def add(self, path: str, name: str | None = None) -> bool:
        mask = OPENED | CLOSED_UNWRITTEN | CREATED
        watch: int = self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask)
        self._paths.setdefault(watch, name or path)
        return watch >= 0

    def events(self) -> Iterator[tuple[str, int]]:
        """The path and the mask of each event since the last call."""
        while True:
            try:
                data = real.read(self._descriptor, 1 << 16)
            except BlockingIOError:
                return
            start = 0
            while start < len(data):
                watch, mask, _, length = _HEADER.unpack_from(data, start)
                start += _HEADER.size + length
                name = os.fsdecode(data[start - length : start].rstrip(b"\0"))
                path = self._paths.get(watch, "")
                yield f"{path}/{name}" if name and path != REPOSITORY else path, mask

    def close(self) -> None:
        if self._descriptor >= 0:
            real.close(self._descriptor)
            self._descriptor = -1


def _kind(project: Project, entry: os.DirEntry[str]) -> str:
    """What can be learned of it without opening it, but for its size and times."""
    kind = states.answer(project, states.EXISTS, entry.path)
    return f"{kind} at {states.answer(project, states.LINK, entry.path)}" if entry.is_symlink() else kind
