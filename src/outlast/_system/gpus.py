"""A machine's GPUs, and which of them an entry of CUDA_VISIBLE_DEVICES means."""

import re
from collections.abc import Sequence
from typing import NamedTuple

VISIBLE, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


class Gpu(NamedTuple):
    """A whole card, or one MIG instance."""

    uuid: str
    model: str
    free: int | None  # None where NVML does not say
    card: str  # the UUID of the whole card
    instance: Sequence[int] = ()  # under MIG: the ids of its GPU instance and its compute instance

    @property
    def memory_id(self) -> str:
        """The compute instances of one GPU instance share its memory."""
        return f"{self.card}/{self.instance[0]}" if self.instance else self.card


class Inventory:
    def __init__(self, gpus: Sequence[Gpu], complete: bool, order: str | None) -> None:
        """`gpus` are in NVML's order, which is the PCI bus's. They are not `complete` if one could not be read."""
        self.gpus = gpus
        # CUDA puts the fastest first unless told otherwise, and its numbers for MIG instances depend on the driver.
        self._numbered = complete and not any(gpu.instance for gpu in gpus)
        self._same_order = order == "PCI_BUS_ID" or len({gpu.model for gpu in gpus}) == 1

    def visible(self, entries: Sequence[str]) -> Sequence[str]:
        """CUDA ignores all from the first index that no device has."""
        for place, entry in enumerate(entries):
            if (index := _index(entry)) is not None and not self._may_exist(index):
                return entries[:place]
        return entries

    def candidates(self, entry: str) -> Sequence[Gpu]:
        """The GPU that `entry` means, or all that it may mean."""
        if (index := _index(entry)) is not None:
            if not self._may_exist(index):
                return []
            return [self.gpus[index]] if self._numbered and self._same_order else self.gpus
        if old_style := re.fullmatch(r"MIG-(GPU-[^/]+)/([0-9]{1,9})/([0-9]{1,9})", entry):
            card, instance = old_style[1].lower(), [int(old_style[2]), int(old_style[3])]
            return [
                gpu for gpu in self.gpus if gpu.card.lower().startswith(card) and [*gpu.instance] == instance
            ]
        if not entry.startswith(("GPU-", "MIG-")):
            return []
        prefix = entry.lower()
        return [
            gpu for gpu in self.gpus if any(uuid.lower().startswith(prefix) for uuid in (gpu.uuid, gpu.card))
        ]

    def _may_exist(self, index: int) -> bool:
        return index >= 0 and (index < len(self.gpus) or not self._numbered)


def _index(entry: str) -> int | None:
    return int(entry) if re.fullmatch(r"-?[0-9]{1,9}", entry) else None
