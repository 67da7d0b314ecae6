"""Noticing that this process has started others, of whose files and connections it hears nothing."""

import resource

from outlast._system import processes


class Children:
    def __init__(self) -> None:
        self._sightings = 0
        self._told: dict[str, int] = {}  # by reader: of how many
        self._faults: int | None = None

    def note(self) -> None:
        self._sightings += 1

    def take(self, reader: str) -> bool:
        """Whether a child has been seen since this reader last asked."""
        told, self._told[reader] = self._told.get(reader, 0), self._sightings
        return self._sightings > told

    def count_all(self) -> None:
        """From now on, every child counts, and not only those that are noted."""
        self._faults = _page_faults_of_ended_children()

    def look(self) -> None:
        """Ask the kernel, since native code and multiprocessing start processes with no audit event."""
        if self._faults is not None:
            earlier, self._faults = self._faults, _page_faults_of_ended_children()
            if earlier != self._faults or processes.has_children():
                self.note()


def _page_faults_of_ended_children() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
