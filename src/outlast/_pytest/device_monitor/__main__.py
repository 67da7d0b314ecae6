"""Lists the GPUs, is told which slot has which, and then keeps each worker's device memory in its status row.

Its standard input is a socket to the main process. It sends an `Inventory`, is sent a folder and the slots' devices,
and answers with an empty notice once it is ready. After that it sends only notices, as text, or an exception.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from outlast._pytest.device_monitor.attribution import Meter
from outlast._pytest.ipc.scratch import (
    PID,
    SAMPLE_REQUESTS,
    SAMPLED,
    VRAM,
    VRAM_LIMIT,
    VRAM_PEAK,
    VRAM_SHARED,
    Scratch,
)
from outlast._system import framing, gpus, processes
from outlast._system.process_table import ProcessTable
from outlast._system.unpatched import readable

if TYPE_CHECKING:
    from outlast._pytest.device_monitor.drm import Drm
    from outlast._pytest.device_monitor.nvml import Nvml

_PAUSE = 0.05  # seconds between samples that no worker asks for


class Sampler:
    def __init__(
        self, scratch: Scratch, table: ProcessTable, devices: Iterable[tuple[list[int], Meter]]
    ) -> None:
        """Each device comes with the slots that it is dealt to."""
        self._scratch, self._table, self._devices = scratch, table, list(devices)
        self._requests = os.open(scratch.folder / SAMPLE_REQUESTS, os.O_RDWR | os.O_NONBLOCK)
        self._told_of_sharing = False

    def run(self) -> NoReturn:
        while True:
            began = time.monotonic()
            self._table.refresh()
            for slots, device in self._devices:
                self._sample(slots, device, began)
            readable([self._requests], max(_PAUSE, min(4 * (time.monotonic() - began), 1)))
            with contextlib.suppress(BlockingIOError):
                os.read(self._requests, 1 << 16)

    def _sample(self, slots: Sequence[int], device: Meter, began: float) -> None:
        table = self._table
        rows = {slot: self._scratch.row(slot) for slot in slots}
        pids = {slot: int(row[PID]) for slot, row in rows.items()}
        ours = set(table.below(os.getppid()))
        workers = {slot: [pid, *table.below(pid)] for slot, pid in pids.items() if pid in ours}
        usage = device.usage(workers) if workers else {}
        limits = sum(rows[slot][VRAM_LIMIT] for slot in workers)
        for slot, row in rows.items():
            if slot in usage and row[PID] == pids[slot]:
                size, own = usage[slot]
                # Workers that cannot be told apart are over their limits once they are so together.
                row[VRAM] = size if own or not limits else size * row[VRAM_LIMIT] / limits
                row[VRAM_PEAK] = max(row[VRAM_PEAK], size)
                if not own:
                    row[VRAM_SHARED] = 1
                    self._tell_of_sharing()
            row[SAMPLED] = -began if slot in workers and slot not in usage else began

    def _tell_of_sharing(self) -> None:
        if not self._told_of_sharing:
            self._told_of_sharing = True
            say(
                "NVML does not say which worker holds a device's memory, as in many containers; "
                "each is taken to hold all that its device has gained"
            )


def say(message: object) -> None:
    with socket.fromfd(0, socket.AF_UNIX, socket.SOCK_STREAM) as caller:
        caller.sendall(framing.pack(message))


def _driver(variable: str) -> "Nvml | Drm":
    if variable == gpus.NVIDIA:
        from outlast._pytest.device_monitor.nvml import Nvml

        return Nvml()
    from outlast._pytest.device_monitor.drm import Drm

    return Drm(variable)


def main() -> None:
    processes.signal_on_parent_death(signal.SIGKILL)
    try:
        driver, frames = _driver(sys.argv[1]), framing.FrameReader()
        say(driver.inventory)
        while data := os.read(0, 1 << 16):
            for folder, devices in frames.unpack(data):
                table = ProcessTable()
                table.refresh()
                meters = [(slots, driver.meter(uuids, certain, table)) for slots, uuids, certain in devices]
                sampler = Sampler(Scratch(Path(folder)), table, meters)
                say("")
                sampler.run()
    except Exception as error:
        # The main process must not import a driver's own classes.
        say(RuntimeError(str(error) or repr(error)))


if __name__ == "__main__":
    main()
