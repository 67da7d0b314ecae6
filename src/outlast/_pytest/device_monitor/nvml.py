"""What NVML says, through NVIDIA's `nvidia-ml-py`. Any one call may be refused or not supported."""

import contextlib
import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import pynvml

from outlast._pytest.device_monitor.attribution import Device, Meter
from outlast._system.gpus import Gpu, Inventory


class Nvml:
    def __init__(self) -> None:
        gpus: list[Gpu] = []
        self._complete = True
        self._handles: dict[str, Any] = {}  # by UUID
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                gpus += list(self._of_card(pynvml.nvmlDeviceGetHandleByIndex(index), len(gpus)))
            except pynvml.NVMLError as error:
                # CUDA does not count a card that a cgroup forbids either.
                self._complete &= error.value == pynvml.NVML_ERROR_NO_PERMISSION
        # NVML lists cards by their place on the PCI bus. CUDA puts the fastest first unless it is told otherwise.
        self.inventory = Inventory(gpus, self._complete, os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")

    def _of_card(self, card: Any, index: int) -> Iterator[Gpu]:
        uuid, split, mode = pynvml.nvmlDeviceGetUUID(card), False, pynvml.NVML_COMPUTEMODE_DEFAULT
        with contextlib.suppress(pynvml.NVMLError):
            split = pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        with contextlib.suppress(pynvml.NVMLError):
            mode = pynvml.nvmlDeviceGetComputeMode(card)
        if not split:
            # CUDA and PyTorch take a UUID only with this prefix, which a Jetson's lacks.
            entry = uuid if uuid.startswith("GPU-") else str(index)
            # An MPS server is the card's one process, and has any number of clients.
            has_mps = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
            yield self._describe(card, uuid)._replace(
                entry=None if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED else entry,
                exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and not has_mps,
            )
            return
        self._complete = False  # even with no instance, it upsets CUDA's numbering
        for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with contextlib.suppress(pynvml.NVMLError):  # no instance has that index, or none of ours
                part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place)
                ids = pynvml.nvmlDeviceGetGpuInstanceId(part), pynvml.nvmlDeviceGetComputeInstanceId(part)
                yield self._describe(part, uuid, ids)

    def _describe(self, handle: Any, card: str, instance: Sequence[int] = ()) -> Gpu:
        uuid, free = pynvml.nvmlDeviceGetUUID(handle), None
        self._handles[uuid] = handle
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            free = memory.free if memory.total else None
        return Gpu(uuid, pynvml.nvmlDeviceGetName(handle), free, card, instance, entry=uuid)

    def meter(self, uuids: Sequence[str], certain: bool, local: Container[int]) -> Meter:
        return Device(self, uuids, certain, local)

    def used(self, uuid: str) -> int | None:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handles[uuid]).used)
        except pynvml.NVMLError:
            return None

    def processes(self, uuid: str) -> dict[int, int] | None:
        """The memory of each process for which NVML has a figure. In a container, the ids may be the host's."""
        try:
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handles[uuid])
        except pynvml.NVMLError:
            return None
        return {process.pid: process.usedGpuMemory for process in listed if process.usedGpuMemory}
