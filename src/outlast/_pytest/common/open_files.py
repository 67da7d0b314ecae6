"""The descriptors and shared memory that the suite gets while it is imported. A fork would share them."""

import contextlib
import os
import stat
from collections.abc import Container
from pathlib import Path

from outlast._pytest.common.descriptors import Descriptor, open_descriptors, shared_mappings
from outlast._system.unpatched import real

_UNUSED_IN_WORKERS = (".coverage", ".testmondata")  # their adapters see to that
_MEMORY_DEVICES = 1  # the major number of /dev/null, /dev/urandom and their like, which keep no state


class OpenFiles:
    def __init__(self) -> None:
        self._inherited = {descriptor.identity for descriptor in open_descriptors()}
        self._opened_by: dict[tuple[int, int], str] = {}

    def look(self, place: str) -> None:
        """Blame `place` for whatever is new since the last look."""
        for descriptor in open_descriptors():
            self._opened_by.setdefault(descriptor.identity, place)

    def of_the_suite(self) -> list[Descriptor]:
        """The descriptors that the suite opened before the last look, and that are still open."""
        new = self._opened_by.keys() - self._inherited
        return [descriptor for descriptor in open_descriptors() if descriptor.identity in new]

    def not_the_suites(self) -> set[tuple[int, int]]:
        """The identities of the other descriptors, such as the ledger's and those of the standard streams."""
        return {each.identity for each in open_descriptors()} - {
            each.identity for each in self.of_the_suite()
        }

    def device(self) -> str | None:
        """Name an open device, if there is one. A driver that has started holds its device open, whoever made it."""
        for descriptor in self.of_the_suite():
            status = descriptor.status
            is_device = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
            if is_device and os.major(status.st_rdev) != _MEMORY_DEVICES:
                return f"the device {descriptor.path} was opened by {self._opened_by[descriptor.identity]}"
        return None

    def connection(self, harmless: Container[tuple[int, int]] = ()) -> str | None:
        """Name anything else that two processes cannot both use, but for the files with the `harmless` identities."""
        for descriptor in self.of_the_suite():
            if descriptor.identity not in harmless and (
                what := _kind_of_stream(descriptor) or _database(descriptor)
            ):
                return f"{what} was opened by {self._opened_by[descriptor.identity]}"
        return None

    def shared_memory(self) -> str | None:
        """Name memory that a fork would share, such as a lock or a value of multiprocessing's, if there is any."""
        for mapping in shared_mappings():
            if not Path(mapping.path).name.startswith(_UNUSED_IN_WORKERS):
                return f"shared memory ({mapping.path}) was mapped at import"
        return None

    def anything_shared(self, harmless: Container[tuple[int, int]] = ()) -> str | None:
        """Name a device, a connection or memory that a fork would share, if there is any."""
        return self.device() or self.connection(harmless) or self.shared_memory()

    def written(self) -> list[Descriptor]:
        """The files that the suite adds to, and its pipes and sockets."""
        return [
            descriptor
            for descriptor in self.of_the_suite()
            if descriptor.is_added_to or (_kind_of_stream(descriptor) and descriptor.access != os.O_RDONLY)
        ]

    def offsets(self) -> dict[int, int]:
        """The offset of each file that can be read, by descriptor.

        One that is only written is safer with a shared one.
        """
        found = {}
        for descriptor in self.of_the_suite():
            if descriptor.is_file and descriptor.access != os.O_WRONLY:
                with contextlib.suppress(OSError):
                    found[descriptor.number] = real.lseek(descriptor.number, 0, os.SEEK_CUR)
        return found


def _kind_of_stream(descriptor: Descriptor) -> str | None:
    mode = descriptor.status.st_mode
    if stat.S_ISSOCK(mode):
        return "a socket"
    if stat.S_ISFIFO(mode):
        return "a pipe"
    if descriptor.path.startswith("anon_inode:"):
        return "an event loop" if "eventpoll" in descriptor.path else descriptor.path.partition(":")[2]
    return None


def _database(descriptor: Descriptor) -> str | None:
    """Describe a file that is both read and written, as SQLite's and HDF5's are. Part of its state is in memory."""
    if not descriptor.is_file or descriptor.access != os.O_RDWR or descriptor.is_added_to:
        return None
    name = Path(descriptor.path).name
    is_lock = (
        not descriptor.status.st_size
        and b"FLOCK" in Path(f"/proc/self/fdinfo/{descriptor.number}").read_bytes()
    )
    if is_lock or name.startswith(_UNUSED_IN_WORKERS):
        return None
    return f"a file for both reading and writing ({name})"
