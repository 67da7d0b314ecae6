"""The back end for each value of a partition's `scheduler`. One is loaded when it is first used."""

import pkgutil
from collections.abc import Mapping

from outlast._campaign.backends.interface import Backend
from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.config.spec import SCHEDULERS, Partition


class Backends:
    def __init__(self, partitions: Mapping[str, Partition], supervisors: Supervisors) -> None:
        self.supervisors = supervisors  # the `BackendServices` of every back end
        self._partitions = partitions
        self._loaded: dict[str, Backend] = {}

    def of(self, partition: str) -> Backend:
        return self.named(self._partitions[partition].scheduler)

    def named(self, scheduler: str) -> Backend:
        if scheduler not in self._loaded:
            backend = pkgutil.resolve_name(f"{__package__}.{SCHEDULERS[scheduler].backend}")
            self._loaded[scheduler] = backend(self.supervisors)
        return self._loaded[scheduler]

    async def close(self) -> None:
        for backend in self._loaded.values():
            await backend.close()
