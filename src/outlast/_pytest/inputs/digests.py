"""Digests of files' contents, remembered for as long as a file stays untouched."""

import hashlib
import os
import stat
from pathlib import Path

from outlast._pytest.inputs.states import MISSING
from outlast._system.unpatched import real

_MOST_READ = 2 << 30  # bytes; a larger file is known by its size and time
_SETTLED = 2_000_000_000  # nanoseconds, after which a new write gets a new time on any file system

Remembered = dict[str, tuple[str, str]]  # a signature of the file's status and the digest, by path


class ChangedMeanwhile(Exception):
    """The file at this path is no longer what the run has read."""


def of_contents(contents: bytes) -> str:
    return hashlib.sha1(contents, usedforsecurity=False).hexdigest()


EMPTY = of_contents(b"")


class Digests:
    def __init__(self, remembered: Remembered) -> None:
        self._earlier = remembered
        self.remembered: Remembered = {}  # those that this run has asked for
        self._as_read: dict[tuple[str, int], str] = {}

    def now(self, path: str) -> str:
        try:
            return self._digest(path, real.stat(path))
        except OSError:
            return MISSING

    def as_read(self, path: str, changed_by: int) -> str:
        """The digest of the file as the run read it, when it had last changed at `changed_by` or before."""
        if (path, changed_by) not in self._as_read:
            digest = self.now(path)
            try:
                is_as_read = real.stat(path).st_ctime_ns <= changed_by
            except OSError:
                is_as_read = False
            if not is_as_read:
                raise ChangedMeanwhile(path)
            self._as_read[path, changed_by] = digest
        return self._as_read[path, changed_by]

    def _digest(self, path: str, status: os.stat_result) -> str:
        if not stat.S_ISREG(status.st_mode):
            return "no file"
        if status.st_size > _MOST_READ:
            return f"{status.st_size} {status.st_mtime_ns}"
        signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        known, digest = self.remembered.get(path) or self._earlier.get(path) or ("", "")
        if known != signature:
            with Path(path).open("rb") as file:
                digest = hashlib.file_digest(file, lambda: hashlib.sha1(usedforsecurity=False)).hexdigest()
        if status.st_ctime_ns < real.file_clock() - _SETTLED:
            self.remembered[path] = signature, digest
        return digest
