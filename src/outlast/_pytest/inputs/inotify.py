"""The kernel's word on which files below rootdir are opened, by any process and from any language."""
# ruff: noqa: PTH118

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator

from outlast._pytest.inputs.project import Project
from outlast._system.unpatched import real

CLOSED_UNWRITTEN, OPENED, CREATED, OVERFLOWED, OF_A_FOLDER = 0x10, 0x20, 0x100, 0x4000, 0x40000000
_HEADER = struct.Struct("iIII")


class CannotWatch(Exception):
    pass


class Inotify:
    def __init__(self, project: Project) -> None:
        if sys.platform != "linux":
            raise CannotWatch("only Linux tells which files native code reads")
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._folders: dict[int, str] = {}
        self.names: list[str] = []  # of all that was below rootdir at first
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise CannotWatch("inotify has no instance left; raise fs.inotify.max_user_instances")
        try:
            self._add_with_bytecode(project.root[:-1] or "/")
            for entry in project.walk():
                self.names.append(project.name(entry.path))
                if entry.is_dir(follow_symlinks=False):
                    self._add_with_bytecode(entry.path)
        except BaseException:
            self.close()
            raise

    def _add_with_bytecode(self, folder: str) -> None:
        for each in (folder, os.path.join(folder, "__pycache__")):
            if not self.add(each) and ctypes.get_errno() == errno.ENOSPC:
                raise CannotWatch(
                    "inotify has no watch left; raise fs.inotify.max_user_watches, or list large folders in "
                    "outlast_ignore_paths"
                )

    def add(self, folder: str) -> bool:
        mask = OPENED | CLOSED_UNWRITTEN | CREATED
        watch: int = self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), mask)
        self._folders[watch] = folder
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
                yield f"{self._folders.get(watch, '')}/{name}", mask

    def close(self) -> None:
        if self._descriptor >= 0:
            real.close(self._descriptor)
            self._descriptor = -1
