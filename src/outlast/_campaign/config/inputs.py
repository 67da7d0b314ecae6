"""The contents of the files that jobs name in `inputs`."""

# ruff: noqa: PTH116, PTH118, PTH123, PTH207 (pathlib is slow over many files, and enters hidden folders)

import asyncio
import contextlib
import functools
import glob
import hashlib
import math
import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.folder import DEFAULT_NAME
from outlast._system.errors import BadInput

Signature = tuple[int, int, int, int]  # size, mtime, ctime, inode
Digests = dict[str, dict[str, str]]  # by job, then by path; that of an executable file ends in EXECUTABLE

EXECUTABLE = "*"

_WORTH_REMEMBERING = 1 << 20
_SETTLED_NS = 2 * 10**9  # a file could change again within one tick of its file system's clock


class Inputs:
    """Reads a file again only if its size, times or inode have changed."""

    def __init__(self, campaign: Campaign) -> None:
        self._campaign = campaign
        self._known: dict[str, tuple[Signature, str]] = {}
        self.last_written: dict[str, tuple[int, str]] = {}  # by job: its newest file's mtime and path
        self.jobs = [name for name, job in campaign.spec.jobs.items() if job.inputs]
        if self.jobs:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                saved = campaign.folder.digests.read_bytes()
                self._known = msgspec.json.decode(saved, type=dict[str, tuple[Signature, str]])

    def read(self, *, most: float = math.inf, strict: bool = True) -> "Snapshot":
        """Read every job's inputs, which may take long. Jobs that would take it past `most` bytes are left unread."""
        return Snapshot(self, self.digests(self.jobs, most, strict))

    def digests(self, jobs: Iterable[str], most: float = math.inf, strict: bool = False) -> Digests:
        """The digests of these jobs' files. Unless `strict`, a file that cannot be read is no error."""
        matches, digest = functools.cache(self._matches), functools.cache(self._digest)
        digests: Digests = {}
        for job in jobs:
            try:
                files: dict[str, Signature] = {}
                for pattern in self._campaign.spec.jobs[job].inputs:
                    if strict and not matches(pattern):
                        raise self._bad(job, f"`{pattern}` matches no file")
                    files |= matches(pattern)
                now = time.time_ns()
                written = ((each[1], path) for path, each in files.items() if each[1] <= now)
                self.last_written[job] = max(written, default=(0, ""))
                unread = sum(each[0] for path, each in files.items() if not self._remembered(path, each))
                if unread <= most:
                    most -= unread
                    digests[job] = {path: digest(path, signature) for path, signature in files.items()}
            except OSError as error:
                if strict:
                    raise self._bad(job, f"{error.filename}: {error.strerror}") from None
                digests[job] = {}
        return digests

    def remember(self) -> None:
        """Save the digests of large files, so that the next command need not read them."""
        known = self._known.copy()  # a thread may be adding to it
        if large := {path: each for path, each in known.items() if each[0][0] >= _WORTH_REMEMBERING}:
            with contextlib.suppress(OSError, UnicodeError):
                self._campaign.folder.digests.write_bytes(msgspec.json.encode(large))

    def _bad(self, job: str, cause: str) -> Exception:
        return BadInput(f"{self._campaign.file}: jobs.{job}.inputs: {cause}")

    def _matches(self, pattern: str) -> dict[str, Signature]:
        home = self._campaign.home
        own = (f"{self._campaign.folder.root}/", f"{home / DEFAULT_NAME}/")
        if (home / pattern).exists():  # a name, whatever it looks like
            pattern = glob.escape(pattern)
        files = {}
        # A folder that matches stands for all that is below it.
        for each in (pattern,) if pattern.endswith("**") else (pattern, f"{pattern.rstrip('/')}/**"):
            for found in glob.iglob(each, root_dir=home, recursive=True):
                path = os.path.join(home, found)
                if not os.path.normpath(path).startswith(own):
                    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # a link to nowhere
                        if stat.S_ISREG((status := os.stat(path)).st_mode):
                            times = (status.st_mtime_ns, status.st_ctime_ns)
                            files[found.removeprefix("./")] = (status.st_size, *times, status.st_ino)
        return files

    def _remembered(self, path: str, signature: Signature) -> str | None:
        known = self._known.get(path)
        return known[1] if known and known[0] == signature else None

    def _digest(self, path: str, signature: Signature) -> str:
        executable = os.stat(os.path.join(self._campaign.home, path)).st_mode & stat.S_IXUSR
        return self._contents(path, signature) + (EXECUTABLE if executable else "")

    def _contents(self, path: str, signature: Signature) -> str:
        if digest := self._remembered(path, signature):
            return digest
        settled = time.time_ns() - signature[2] > _SETTLED_NS
        with open(os.path.join(self._campaign.home, path), "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if settled:
            self._known[path] = (signature, digest)
        return digest


class Snapshot:
    """The inputs as fingerprints know them, and what has been seen to happen to them since."""

    def __init__(self, inputs: Inputs, digests: Digests) -> None:
        self._inputs = inputs
        self._looking: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._looked_at: dict[str, float] = {}
        self.digests = digests
        self.unread = set(inputs.jobs) - set(digests)
        self.changed: dict[str, set[str]] = {}  # paths, by job

    async def compare(self, jobs: Iterable[str]) -> None:
        asked = time.monotonic()
        for job in filter(self.digests.__contains__, jobs):
            async with self._looking[job]:
                if self._looked_at.get(job, -math.inf) > asked:
                    continue  # attempts that end together share a look
                start = time.monotonic()
                now = (await asyncio.to_thread(self._inputs.digests, [job]))[job]
                self._looked_at[job] = start
            if paths := {path for path, _ in self.digests[job].items() ^ now.items()}:
                self.changed.setdefault(job, set()).update(paths)

    def written_since(self, job: str, moment: float) -> str | None:
        """A file that, at the last look, had been written after `moment`, if only with its old contents."""
        written, path = self._inputs.last_written.get(job, (0, ""))
        return path if written / 1e9 >= moment else None
