"""This machine's devices, and the main process's end of the device monitor. No trouble with a driver fails a run."""

import contextlib
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from outlast._pytest.engine.events import Notice
from outlast._pytest.engine.schedule.device_needs import DeviceSet
from outlast._pytest.engine.settings import Devices, can_find_devices
from outlast._pytest.ipc.scratch import SAMPLE_REQUESTS, SAMPLED, Scratch
from outlast._system import framing, gpus, processes
from outlast._system.gpus import Gpu, Inventory
from outlast._system.quantities import counted, format_duration, format_size
from outlast._system.unpatched import readable, real

_PATIENCE = 30.0  # seconds; a driver that is not kept loaded takes a few for each card
_DRIVERS = {gpus.NVIDIA: "NVML", gpus.AMD: "AMD's driver", gpus.INTEL: "Intel's driver"}


class LocalDevices:
    """Finds the devices to deal, and has their memory measured. Closing it ends the monitor."""

    def __init__(self, given: Devices | None, emit: Callable[[Notice], None]) -> None:
        self.dealt = given if given and given.names else None  # what workers are told
        self.found = DeviceSet(given.names if given else [], {})  # what the plan is made for
        self._given, self._emit = given, emit
        self._driver = _DRIVERS.get(given.variable) if given else None
        self._candidates: list[Sequence[Gpu]] = []  # for each that is dealt
        self._monitor: subprocess.Popen[bytes] | None = None
        self._frames, self._inbox = framing.FrameReader(), deque[Any]()
        self._rows: list[memoryview[float]] = []

    def find(self) -> None:
        """Asks the driver for the devices. It is called before any worker starts, and so takes any memory."""
        given = self._given
        if not given or given.names == [""] or not can_find_devices(given.variable):
            return
        if given.variable == gpus.INTEL and re.search(
            r":[0-9.,]*[1-9]", os.environ.get("ONEAPI_DEVICE_SELECTOR", "")
        ):
            raise pytest.UsageError(
                "--outlast-devices: each worker's device is its number 0, so ONEAPI_DEVICE_SELECTOR must name no other"
            )
        with self._advisory():
            self._socket, theirs = real.socketpair()
            self._socket.setblocking(True)
            with contextlib.closing(theirs):
                self._monitor = subprocess.Popen(
                    [sys.executable, "-P", "-m", "outlast._pytest.device_monitor", given.variable],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            inventory: Inventory = self._wait()
            if not inventory.gpus:
                raise RuntimeError("it lists no GPU")
            self._choose(given, inventory, _names(given, inventory))

    def _choose(self, given: Devices, inventory: Inventory, names: list[str]) -> None:
        self._candidates = [inventory.candidates(name) for name in names]
        ids, free, lines = [], {}, {}
        for name, candidates in zip(names, self._candidates, strict=True):
            ids.append(candidates[0].memory_id if _is_certain(candidates) else name)
            if sizes := [gpu.free for gpu in candidates if gpu.free is not None]:
                free[ids[-1]] = min(sizes)
            room = f"{format_size(min(sizes))} free" if sizes else f"{self._driver} does not give its memory"
            if _is_certain(candidates):
                lines[name] = f"{candidates[0].model}, {room}"
            else:
                lines[name] = (
                    f"one of {len(candidates)}, {room}" if candidates else f"unknown to {self._driver}"
                )
        exclusive = {
            each
            for each, found in zip(ids, self._candidates, strict=True)
            if any(gpu.exclusive for gpu in found)
        }
        self.dealt, self.found = given._replace(names=names), DeviceSet(ids, free, exclusive)
        routine = all(map(_is_certain, self._candidates)) and free.keys() >= set(ids)
        text = ", ".join(f"{name or 'none':.12} ({line})" for name, line in lines.items())
        if not all(_is_certain(each) for each in self._candidates if each):
            text += "; name them by UUID, or each is taken to be the smallest that it may be"
        if exclusive:
            text += f"; in the compute mode EXCLUSIVE_PROCESS, so at most {self.found.most_slots} can work at once"
        self._emit(Notice(f"devices: {text}", routine and not exclusive))

    def start_sampling(self, scratch: Scratch, slots: int) -> None:
        devices: dict[str, tuple[list[int], list[str], bool]] = {}
        if not self._monitor:
            return
        for slot in range(slots):
            place = slot % len(self._candidates)
            if candidates := self._candidates[place]:
                own, uuids, _ = devices.setdefault(self.found.ids[place], ([], [], _is_certain(candidates)))
                own.append(slot)
                uuids += [gpu.uuid for gpu in candidates if gpu.uuid not in uuids]
                self._rows.append(scratch.row(slot))
        if not devices:
            self.close()
            return
        with self._advisory():
            scratch.make_pipe(SAMPLE_REQUESTS)
            for row in self._rows:
                row[SAMPLED] = real.monotonic()
            self._socket.sendall(framing.pack((str(scratch.folder), [*devices.values()])))
            self._wait()  # until it knows what the devices hold without us

    def pass_on_notices(self) -> None:
        with self._advisory():
            while self._monitor and (notice := self._receive(0)):
                self._emit(Notice(notice))

    def _wait(self) -> Any:
        if (message := self._receive(_PATIENCE)) is None:
            raise RuntimeError(f"no answer in {format_duration(_PATIENCE)}")
        return message

    def _receive(self, seconds: float) -> Any:
        """The monitor's next message, or None if there is none within `seconds`."""
        assert self._monitor
        while not self._inbox:
            if not readable([self._socket.fileno()], seconds):
                return None
            if not (data := self._socket.recv(1 << 16)):
                raise RuntimeError(f"its process ended with {processes.describe_exit(self._monitor.wait(1))}")
            self._inbox += self._frames.unpack(data)
        if isinstance(message := self._inbox.popleft(), Exception):
            raise message
        return message

    @contextlib.contextmanager
    def _advisory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError, subprocess.SubprocessError) as error:
            unset = f", and {self._given.variable} stays unset" if self._given and not self.dealt else ""
            self._emit(Notice(f"device memory is not being measured{unset}: {self._driver}: {error}"))
            self.close()

    def close(self) -> None:
        if monitor := self._monitor:
            self._monitor = None
            self._socket.close()
            monitor.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                monitor.wait(1)
        for row in self._rows:
            row[SAMPLED] = 0


def _names(given: Devices, inventory: Inventory) -> list[str]:
    """The entries to deal. A worker whose entry is no device would skip its tests, and the run would pass."""
    if given.listed:
        if missing := [name for name in given.names if not inventory.may_exist(name)]:
            count = counted(len(inventory.gpus), "device")
            raise pytest.UsageError(
                f"--outlast-devices: {missing[0]} is none of the {count} that can be used here"
            )
        return given.names
    names = list(inventory.visible(given.names or [gpu.entry for gpu in inventory.gpus if gpu.entry]))
    if given.variable == gpus.AMD:
        # Slurm sets them all alike, which makes sense only if its indices start from 0.
        places = next(filter(None, map(os.environ.get, gpus.AMD_FILTERS)), "").split(",")
        if all(place.isdecimal() and int(place) < len(names) for place in places):
            names = [names[int(place)] for place in places]
    return names or [""]


def _is_certain(candidates: Sequence[Gpu]) -> bool:
    return len({gpu.memory_id for gpu in candidates}) == 1
