"""Lists the GPUs, is told which slot has which, and then keeps each worker's device memory in its status row.

It talks to the main process in lines of JSON.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from outlast._pytest.device_monitor.attribution import Device
from outlast._pytest.device_monitor.nvml import Nvml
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
from outlast._system import processes
from outlast._system.process_table import ProcessTable
from outlast._system.unpatched import readable

_PAUSE = 0.05  # seconds between samples that no worker asks for


class Sampler:
    def __init__(
        self, nvml: Nvml, scratch: Scratch, devices: Iterable[tuple[list[int], list[str], bool]]
    ) -> None:
        """Each device comes as its slots, its UUIDs, and whether it is certain that it is those."""
        self._scratch, self._table = scratch, ProcessTable()
        self._table.refresh()
        self._devices = [
            (slots, Device(nvml, uuids, certain, self._table)) for slots, uuids, certain in devices
        ]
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

    def _sample(self, slots: Sequence[int], device: Device, began: float) -> None:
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
                notice="NVML does not say which worker holds a device's memory, as in many containers; "
                "each is taken to hold all that its device has gained"
            )


def say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def main() -> None:
    processes.signal_on_parent_death(signal.SIGKILL)
    try:
        nvml = Nvml()
        say(gpus=nvml.gpus, complete=nvml.complete)
        if line := sys.stdin.readline():
            folder, devices = json.loads(line)
            sampler = Sampler(nvml, Scratch(Path(folder)), devices)
            say(ready=True)
            sampler.run()
    except Exception as error:
        say(error=str(error) or repr(error))


if __name__ == "__main__":
    main()
