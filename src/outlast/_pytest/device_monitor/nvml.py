"""What NVML says, through NVIDIA's `nvidia-ml-py`. Any one call may be refused or not supported."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pynvml

from outlast._system.gpus import Gpu


class Nvml:
    def __init__(self) -> None:
        self.gpus: list[Gpu] = []
        self.complete = True
        self._handles: dict[str, Any] = {}  # by UUID
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                self.gpus += list(self._of_card(pynvml.nvmlDeviceGetHandleByIndex(index)))
            except pynvml.NVMLError as error:
                # CUDA does not count a card that a cgroup forbids either.
                self.complete &= error.value == pynvml.NVML_ERROR_NO_PERMISSION

    def _of_card(self, card: Any) -> Iterator[Gpu]:
        uuid, split = pynvml.nvmlDeviceGetUUID(card), False
        with contextlib.suppress(pynvml.NVMLError):
            split = pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        if not split:
            yield self._describe(card, uuid)
            return
        self.complete = False  # even with no instance, it upsets CUDA's numbering
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with contextlib.suppress(pynvml.NVMLError):  # no instance has that index, or none of ours
                part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
                ids = pynvml.nvmlDeviceGetGpuInstanceId(part), pynvml.nvmlDeviceGetComputeInstanceId(part)
                yield self._describe(part, uuid, ids)

    def _describe(self, handle: Any, card: str, instance: Sequence[int] = ()) -> Gpu:
        uuid, free = pynvml.nvmlDeviceGetUUID(handle), None
        self._handles[uuid] = handle
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            free = memory.free if memory.total else None
        return Gpu(uuid, pynvml.nvmlDeviceGetName(handle), free, card, instance)

    def used(self, uuid: str) -> int | None:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handles[uuid]).used)
        except pynvml.NVMLError:
            return None

    def processes(self, uuid: str) -> dict[int, int] | None:
        """The memory of those for which it has a figure. In a container, the ids may be the host's."""
        try:
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handles[uuid])
        except pynvml.NVMLError:
            return None
        return {process.pid: process.usedGpuMemory for process in listed if process.usedGpuMemory}
