"""A machine's GPUs, and which of them an entry of a variable such as CUDA_VISIBLE_DEVICES means."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

NVIDIA, AMD, INTEL = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
# ROCm applies these to the devices that its own variable has left, and counts those from 0.
AMD_FILTERS = ("HIP_VISIBLE_DEVICES", NVIDIA, "GPU_DEVICE_ORDINAL")


class Gpu(NamedTuple):
    """A whole card, or a part of one that programs see as a device: a MIG instance, or a tile."""

    uuid: str
    model: str
    free: int | None  # None where the driver does not say
    card: str  # the UUID of the whole card
    instance: Sequence[int] = ()  # under MIG: the ids of its GPU instance and its compute instance
    entry: str | None = None  # that selects it; None if it is not to be dealt unless the user names it
    exclusive: bool = False  # only one process at a time may use it

    @property
    def memory_id(self) -> str:
        """An id that is equal for devices that share their memory, as the parts of one MIG GPU instance do."""
        return f"{self.card}/{self.instance[0]}" if self.instance else self.card


class Inventory:
    def __init__(self, gpus: Sequence[Gpu], complete: bool, in_order: bool) -> None:
        """`gpus` are not `complete` if one could not be read. If `in_order`, their places are their indices."""
        self.gpus = gpus
        self._complete = complete
        self._in_order = in_order or len({gpu.model for gpu in gpus}) == 1

    def visible(self, entries: Sequence[str]) -> Sequence[str]:
        """The entries before the first that is surely no device. The drivers ignore all from there on."""
        return list(itertools.takewhile(self.may_exist, entries))

    def may_exist(self, entry: str) -> bool:
        if (index := _index(entry)) is not None:
            return index >= 0 and (index < len(self.gpus) or not self._complete)
        # Level Zero writes a tile as `0.1`.
        return not self._complete or bool(self.candidates(entry) or re.fullmatch(r"[0-9]+(\.[0-9]+)+", entry))

    def candidates(self, entry: str) -> Sequence[Gpu]:
        """The GPU that `entry` means, or all that it may mean."""
        if (index := _index(entry)) is not None:
            if not self.may_exist(entry):
                return []
            return [self.gpus[index]] if self._complete and self._in_order else self.gpus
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


def _index(entry: str) -> int | None:
    return int(entry) if re.fullmatch(r"-?[0-9]{1,9}", entry) else None
