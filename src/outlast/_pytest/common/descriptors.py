"""What a process has open and mapped, as the kernel lists it. Elsewhere than on Linux the lists are empty."""

import contextlib
import fcntl
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

from outlast._system.unpatched import kernel_text, real

_SCRATCH_FILE = re.compile(r"/outlast-\w{8}/[^/]+$")


class Descriptor(NamedTuple):
    number: int
    status: os.stat_result

    @property
    def identity(self) -> tuple[int, int]:
        return self.status.st_dev, self.status.st_ino

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def path(self) -> str:
        """The file's path, or the kernel's words for what has none, such as "pipe:[7]"."""
        return real.readlink(f"/proc/self/fd/{self.number}")

    @property
    def access(self) -> int:
        """One of `os.O_RDONLY`, `os.O_WRONLY` and `os.O_RDWR`."""
        return fcntl.fcntl(self.number, fcntl.F_GETFL) & os.O_ACCMODE

    @property
    def is_added_to(self) -> bool:
        """Whether it is a named file that is only written, or only written at its end."""
        appends = fcntl.fcntl(self.number, fcntl.F_GETFL) & os.O_APPEND
        return self.writes_a_named_file and bool(self.access == os.O_WRONLY or appends)

    @property
    def writes_a_named_file(self) -> bool:
        return self.is_file and self.status.st_nlink > 0 and self.access != os.O_RDONLY


def open_descriptors() -> list[Descriptor]:
    found = []
    if sys.platform == "linux":
        for number in map(int, real.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # the listing's own
                found.append(Descriptor(number, real.fstat(number)))
    return found


def files_being_written() -> list[Descriptor]:
    """The named files that are open for writing, other than those in a run's scratch folder."""
    writing = (each for each in open_descriptors() if each.writes_a_named_file)
    return [each for each in writing if not _SCRATCH_FILE.search(each.path)]


def append_from_now_on(descriptor: Descriptor) -> None:
    """Make writes go to the end of a file that other processes write to as well, unless it is also read."""
    if descriptor.access == os.O_WRONLY:
        flags = fcntl.fcntl(descriptor.number, fcntl.F_GETFL)
        fcntl.fcntl(descriptor.number, fcntl.F_SETFL, flags | os.O_APPEND)


def _descriptors_of(pid: int, path: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        status = real.stat(path)
        for number in real.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.path.samestat(real.stat(f"/proc/{pid}/fd/{number}"), status):
                    yield number


def has_open(pid: int, path: str) -> bool:
    return any(_descriptors_of(pid, path))


def holds_a_lock(pid: int, path: str) -> bool:
    return any("\nlock:" in kernel_text(f"/proc/{pid}/fdinfo/{each}") for each in _descriptors_of(pid, path))


class Mapping(NamedTuple):
    start: int
    end: int
    path: str


def loaded_code() -> set[str]:
    """The files that this process has mapped to run them."""
    return {each.path for each in _mappings(b"..x.") if each.path.startswith("/")}


def mapped_files() -> set[str]:
    """The files that this process has mapped, as code or as data, but for a run's own."""
    paths = {each.path for each in _mappings(b"r...")}
    return {path for path in paths if path.startswith("/") and not _SCRATCH_FILE.search(path)}


def private_memory() -> list[Mapping]:
    """What this process has allocated, as opposed to mapped from files."""
    return [each for each in _mappings(b"rw-p") if each.path in ("", "[heap]")]


def shared_mappings() -> list[Mapping]:
    """The memory in which this process and a fork of it would see each other's writes, but for a run's own."""
    return [each for each in _mappings(b".w.s") if not _SCRATCH_FILE.search(each.path)]


def _mappings(permissions: bytes) -> list[Mapping]:
    """This process's mappings whose permissions, such as "rw-p", match this pattern."""
    if sys.platform != "linux":
        return []
    with real.FileIO("/proc/self/maps") as file:
        listing = file.readall()
    rows = re.findall(rb"^(\w+)-(\w+) " + permissions + rb" \S+ \S+ \S+ *(.*)", listing, re.MULTILINE)
    return [
        Mapping(int(start, 16), int(end, 16), os.fsdecode(path).removesuffix(" (deleted)"))
        for start, end, path in rows
    ]
