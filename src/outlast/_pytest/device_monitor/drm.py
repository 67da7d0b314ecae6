"""AMD's and Intel's GPUs, as their kernel drivers describe them. It needs no library.

The layouts of the queries are those of the kernel's `xe_drm.h` and `i915_drm.h`.
"""

import contextlib
import ctypes
import fcntl
import os
import re
import struct
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from pathlib import Path

from outlast._pytest.device_monitor.attribution import Meter, Usage
from outlast._system import gpus
from outlast._system.gpus import Gpu, Inventory
from outlast._system.unpatched import kernel_text

ROOT = Path("/")

_XE_QUERY, _XE_MEMORY_REGIONS = 0xC0286440, 1
_I915_QUERY, _I915_MEMORY_REGIONS = 0xC0106479, 4
_REGION = struct.Struct("=H6xQQ64x")  # its class, its size, and what is used (xe) or free (i915)
_DEVICE_MEMORY = 1  # the class of a region that is on the card
_MEMORY_LINE = re.compile(r"^drm-(total|resident|memory)-(vram\d*|local\d+):\s*(\d+) ?([KM]?)", re.MULTILINE)


class Drm:
    def __init__(self, variable: str) -> None:
        found = list(_amd_gpus()) if variable == gpus.AMD else _intel_gpus()
        self.inventory = Inventory(found, complete=True, in_order=True)

    def meter(self, uuids: Sequence[str], certain: bool, local: Container[int]) -> Meter:
        return self  # a worker sees only its own device, so all that it holds is there

    def usage(self, workers: Mapping[int, Collection[int]]) -> Mapping[int, Usage]:
        usage = {}
        for slot, pids in workers.items():
            # A client shows once for each descriptor, in each process that has inherited it.
            sizes = dict(client for pid in pids for client in _clients(pid)).values()
            known = [size for size in sizes if size is not None]
            if known or not sizes:
                usage[slot] = Usage(sum(known), own=True)
        return usage


def _clients(pid: int) -> Iterator[tuple[tuple[str, ...], int | None]]:
    """The id of each DRM client of a process, with its device memory, or None if the driver gives none."""
    process = ROOT / f"proc/{pid}"
    with contextlib.suppress(OSError):  # it has ended
        for descriptor in list((process / "fd").iterdir()):
            with contextlib.suppress(OSError):  # it has been closed
                if descriptor.readlink().is_relative_to("/dev/dri"):
                    text = (process / "fdinfo" / descriptor.name).read_text()
                    client = re.findall(r"^(?:drm-pdev|drm-client-id|pasid):\s*(\S+)", text, re.MULTILINE)
                    yield tuple(client), device_memory(text)


def device_memory(fdinfo: str) -> int | None:
    """The bytes that a client holds in a card's own memory, from the kernel's "DRM client usage stats"."""
    regions: dict[str, int] = {}
    for _, region, number, unit in _MEMORY_LINE.findall(fdinfo):
        # `total` includes what has been evicted for want of room. Older drivers have only `memory`.
        regions[region] = max(regions.get(region, 0), int(number) << {"": 0, "K": 10, "M": 20}[unit])
    return sum(regions.values()) if regions else None


def _amd_gpus() -> Iterator[Gpu]:
    """The GPUs in the order in which ROCm counts them: that of the driver's topology, less those out of reach."""
    index = 0
    for node in sorted(ROOT.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda path: int(path.name)):
        facts = dict(re.findall(r"^(\w+) (\d+)$", _text(node / "properties"), re.MULTILINE))
        name = f"renderD{facts.get('drm_render_minor')}"
        if facts.get("simd_count", "0") == "0":  # a CPU, or a GPU that a cgroup hides
            continue
        try:
            os.close(os.open(ROOT / "dev/dri" / name, os.O_RDWR))
        except OSError:
            continue
        device = ROOT / "sys/class/drm" / name / "device"
        total, used = _text(device / "mem_info_vram_total"), _text(device / "mem_info_vram_used")
        yield Gpu(
            uuid=f"GPU-{int(facts.get('unique_id', 0)):016x}",
            model=_text(device / "product_name") or f"AMD {int(facts.get('device_id', 0)):#06x}",
            free=int(total) - int(used or 0) if total else None,
            card=name,
            entry=str(index),
        )
        index += 1


def _intel_gpus() -> list[Gpu]:
    """The devices in the order in which Level Zero counts them: cards by PCI address, and then integrated GPUs."""
    whole_cards = os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"  # or else each tile is a device
    cards: list[Gpu] = []
    integrated: list[Gpu] = []
    for node in sorted(
        ROOT.glob("sys/class/drm/renderD*"), key=lambda path: (path / "device").resolve().name
    ):
        if (driver := (node / "device/driver").resolve().name) not in ("xe", "i915"):
            continue
        try:
            file = (ROOT / "dev/dri" / node.name).open("r+b", buffering=0)
        except OSError:
            continue
        with file:
            tiles = _free_memory(file.fileno(), driver)
        model = f"Intel {_text(node / 'device/device')}"
        if not tiles:
            integrated.append(Gpu(node.name, model, None, node.name))
        for tile, free in enumerate([sum(tiles)] if tiles and whole_cards else tiles):
            cards.append(
                Gpu(f"{node.name}.{tile}", model, free, f"{node.name}.{tile}", entry=str(len(cards)))
            )
    # Beside a card, an integrated GPU is there for the screen, and Level Zero may not even list it.
    return (
        cards + integrated
        if cards
        else [gpu._replace(entry=str(index)) for index, gpu in enumerate(integrated)]
    )


def _free_memory(descriptor: int, driver: str) -> list[int]:
    """The free bytes of each tile of an Intel GPU. To an unprivileged process, the driver may call all of it free."""

    def query(size: int) -> tuple[int, bytes]:
        answer = ctypes.create_string_buffer(size)
        if driver == "xe":
            request = struct.pack("=QIIQ16x", 0, _XE_MEMORY_REGIONS, size, ctypes.addressof(answer))
            return struct.unpack_from("=I", fcntl.ioctl(descriptor, _XE_QUERY, request), 12)[0], answer.raw
        item = ctypes.create_string_buffer(
            struct.pack("=QiIQ", _I915_MEMORY_REGIONS, size, 0, ctypes.addressof(answer))
        )
        fcntl.ioctl(descriptor, _I915_QUERY, struct.pack("=IIQ", 1, 0, ctypes.addressof(item)))
        return struct.unpack_from("=i", item, 8)[0], answer.raw

    size, _ = query(0)  # which asks only for the size of the answer
    if size <= 0:  # an i915 from before Intel had cards
        return []
    regions = _REGION.iter_unpack(query(size)[1][8 if driver == "xe" else 16 :])
    return [
        total - other if driver == "xe" else other for kind, total, other in regions if kind == _DEVICE_MEMORY
    ]


def _text(path: Path) -> str:
    return kernel_text(path).strip()
