"""Noticing that this process has started others, of whose files and connections it hears nothing."""

import resource

from outlast._system import processes


class Children:
    def __init__(self) -> None:
        self.sightings = 0  # only grows, so that each reader can tell what is new to it
        self._faults: int | None = None

    def note(self) -> None:
        self.sightings += 1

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
