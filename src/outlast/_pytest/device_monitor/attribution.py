"""Whose a device's memory is: by process id where NVML's ids are ours, and else by what the device has gained."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple, Protocol

_NOISE = 32 << 20  # a driver's own use varies by this much


class Source(Protocol):
    def used(self, uuid: str) -> int | None: ...

    def processes(self, uuid: str) -> dict[int, int] | None: ...


class Usage(NamedTuple):
    size: int
    own: bool  # or else it is that of all the device's workers together


class Meter(Protocol):
    def usage(self, workers: Mapping[int, Collection[int]]) -> Mapping[int, Usage]:
        """The device memory of each slot for which it is known. `workers` has the process ids of each slot."""


class Device:
    """Measures one device's memory through NVML. Several MIG instances may share it."""

    def __init__(self, source: Source, uuids: Sequence[str], certain: bool, local: Container[int]) -> None:
        """Unless it is `certain`, the device is only one of `uuids`. `local` are the process ids that exist here."""
        self._source, self._uuids, self._certain, self._local = source, uuids, certain, local
        self._ids_match = False
        self._unexplained_at_start = self._read()[1]

    def usage(self, workers: Mapping[int, Collection[int]]) -> Mapping[int, Usage]:
        listed, unexplained = self._read()
        sizes = {slot: sum((listed or {}).get(pid, 0) for pid in pids) for slot, pids in workers.items()}
        self._ids_match |= any(sizes.values())
        if not (self._ids_match and listed is not None):
            if unexplained is None or self._unexplained_at_start is None:
                return {}
            if (gained := unexplained - self._unexplained_at_start) > _NOISE:
                return dict.fromkeys(workers, Usage(gained, len(workers) == 1))
        return {slot: Usage(size, True) for slot, size in sizes.items()}

    def _read(self) -> tuple[dict[int, int] | None, int | None]:
        """The memory of each process, and how much is used by none that can be seen from here."""
        before = self._used()
        lists = [each for uuid in self._uuids if (each := self._source.processes(uuid)) is not None]
        listed = {pid: size for each in lists for pid, size in each.items()} if lists else None
        # Twice, so that what is taken or freed between two calls does not look like nobody's.
        if before is None or (after := self._used()) is None:
            return listed, None
        return listed, min(before, after) - sum(
            size for pid, size in (listed or {}).items() if pid in self._local
        )

    def _used(self) -> int | None:
        return self._source.used(self._uuids[0]) if self._certain else None
