"""The contents of the files that jobs name in `inputs`."""

# ruff: noqa: PTH112, PTH113, PTH116, PTH118, PTH123, PTH207 (its `**` would enter hidden folders)

import contextlib
import glob
import hashlib
import os
import stat
import time
from collections.abc import Iterator

import msgspec

from outlast._campaign.campaign import Campaign
from outlast._campaign.folder import DEFAULT_NAME
from outlast._campaign.parse import Mistake

Signature = tuple[int, int, int, int]
Digests = dict[str, dict[str, str]]  # by job, then by path

_WORTH_REMEMBERING = 1 << 20
_SETTLED_NS = 2 * 10**9  # a file could change again within one tick of its file system's clock


class Inputs:
    """Reads a file again only if its size, times or inode have changed."""

    def __init__(self, campaign: Campaign) -> None:
        self._campaign = campaign
        self._known: dict[str, tuple[Signature, str]] = {}
        self.declared = any(job.inputs for job in campaign.spec.jobs.values())
        if self.declared:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                saved = campaign.folder.digests.read_bytes()
                self._known = msgspec.json.decode(saved, type=dict[str, tuple[Signature, str]])

    def read(self, *, strict: bool = True) -> Digests:
        """Blocks. Unless `strict`, a file that has gone or cannot be read is merely left out."""
        by_glob: dict[str, dict[str, str]] = {}
        digests: Digests = {}
        for name, job in self._campaign.spec.jobs.items():
            digests[name] = {}
            for pattern in job.inputs:
                try:
                    if pattern not in by_glob:
                        by_glob[pattern] = dict(self._matches(pattern))
                    digests[name] |= by_glob[pattern]
                    cause = None if by_glob[pattern] else f"`{pattern}` matches no file"
                except OSError as error:
                    cause = f"{error.filename}: {error.strerror}"
                if cause and strict:
                    raise self._campaign.bad_input(Mistake(f"jobs.{name}.inputs", cause))
        return digests

    def remember(self) -> None:
        """Spare the next command the reading of large files."""
        large = {path: known for path, known in self._known.items() if known[0][0] >= _WORTH_REMEMBERING}
        if large:
            with contextlib.suppress(OSError, UnicodeError):
                self._campaign.folder.digests.write_bytes(msgspec.json.encode(large))

    def _matches(self, pattern: str) -> Iterator[tuple[str, str]]:
        home = self._campaign.home
        own = (f"{self._campaign.folder.root}/", f"{home / DEFAULT_NAME}/")
        if os.path.isdir(home / pattern):
            pattern = os.path.join(glob.escape(pattern), "**")
        elif os.path.isfile(home / pattern):
            pattern = glob.escape(pattern)
        for found in glob.iglob(pattern, root_dir=home, recursive=True):
            path = os.path.join(home, found)
            if not os.path.normpath(path).startswith(own) and (digest := self._digest(path)):
                yield os.path.normpath(found), digest

    def _digest(self, path: str) -> str | None:
        try:
            status = os.stat(path)
        except FileNotFoundError:  # a link to nowhere
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        signature = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        if (known := self._known.get(path)) and known[0] == signature:
            return known[1]
        settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if settled:
            self._known[path] = (signature, digest)
        return digest


def changes(before: Digests, after: Digests) -> dict[str, set[str]]:
    """The paths that differ, for each job that has any."""
    differing = {job: {path for path, _ in before[job].items() ^ after[job].items()} for job in before}
    return {job: paths for job, paths in differing.items() if paths}
