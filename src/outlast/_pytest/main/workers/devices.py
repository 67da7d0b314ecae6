"""This machine's devices, and the main process's end of the device monitor. No trouble with NVML fails a run."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from outlast._pytest.ipc.scratch import SAMPLE_REQUESTS, SAMPLED, Scratch
from outlast._pytest.main.events import Notice
from outlast._pytest.main.schedule.device_needs import DeviceSet
from outlast._pytest.main.settings import Devices, has_nvml
from outlast._system import gpus, processes
from outlast._system.gpus import Gpu, Inventory
from outlast._system.quantities import format_duration, format_size
from outlast._system.unpatched import readable, real

_PATIENCE = 30.0  # seconds; a driver that is not kept loaded takes a few for each card


class _NoAnswer(Exception):
    pass


class LocalDevices:
    """Closing it ends the monitor."""

    def __init__(self, given: Devices | None, emit: Callable[[Notice], None]) -> None:
        self.dealt = given if given and given.names else None  # what workers are told
        self.found = DeviceSet(given.names if given else [], {})  # what the plan is made for
        self._given, self._emit = given, emit
        self._candidates: list[Sequence[Gpu]] = []  # for each that is dealt
        self._monitor: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._rows: list[memoryview[float]] = []

    def find(self) -> None:
        """Before any worker starts, so that the free memory is what the workers can have."""
        given = self._given
        if not given or given.variable != gpus.VISIBLE or given.names == [""] or not has_nvml():
            return
        with self._advisory():
            self._monitor = subprocess.Popen(
                [sys.executable, "-P", "-m", "outlast._pytest.device_monitor"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            answer = self._wait()
            if not answer["gpus"]:
                raise _NoAnswer("it lists no GPU")
            order = os.environ.get(gpus.ORDER)
            self._choose(given, Inventory([Gpu(*each) for each in answer["gpus"]], answer["complete"], order))

    def _choose(self, given: Devices, inventory: Inventory) -> None:
        names = given.names or [gpu.uuid for gpu in inventory.gpus]
        if not given.listed:
            names = list(inventory.visible(names)) or [""]
        self._candidates = [inventory.candidates(name) for name in names]
        ids, free, lines = [], {}, {}
        for name, candidates in zip(names, self._candidates, strict=True):
            ids.append(candidates[0].memory_id if _is_certain(candidates) else name)
            if sizes := [gpu.free for gpu in candidates if gpu.free is not None]:
                free[ids[-1]] = min(sizes)
            room = f"{format_size(min(sizes))} free" if sizes else "NVML does not give its memory"
            if _is_certain(candidates):
                lines[name] = f"{candidates[0].model}, {room}"
            else:
                lines[name] = f"one of {len(candidates)}, {room}" if candidates else "unknown to NVML"
        self.dealt, self.found = given._replace(names=names), DeviceSet(ids, free)
        routine = all(map(_is_certain, self._candidates)) and free.keys() >= set(ids)
        text = ", ".join(f"{name or 'none':.12} ({line})" for name, line in lines.items())
        if not all(_is_certain(each) for each in self._candidates if each):
            text += "; name them by UUID, or each is taken to be the smallest that it may be"
        self._emit(Notice(f"devices: {text}", routine))

    def start_sampling(self, scratch: Scratch, slots: int) -> None:
        devices: dict[str, tuple[list[int], list[str], bool]] = {}
        for slot in range(slots) if self._monitor and self._candidates else ():
            place = slot % len(self._candidates)
            if candidates := self._candidates[place]:
                own, uuids, _ = devices.setdefault(self.found.ids[place], ([], [], _is_certain(candidates)))
                own.append(slot)
                uuids += [gpu.uuid for gpu in candidates if gpu.uuid not in uuids]
                self._rows.append(scratch.row(slot))
        if not devices:
            self.close()
            return
        assert self._monitor and self._monitor.stdin
        with self._advisory():
            scratch.make_pipe(SAMPLE_REQUESTS)
            for row in self._rows:
                row[SAMPLED] = real.monotonic()
            self._monitor.stdin.write(json.dumps([str(scratch.folder), [*devices.values()]]).encode() + b"\n")
            self._wait()  # until it knows what the devices hold without us

    def pass_on_notices(self) -> None:
        with self._advisory():
            while self._monitor and (message := self._receive(0)):
                self._emit(Notice(message["notice"]))

    def _wait(self) -> dict[str, Any]:
        if message := self._receive(_PATIENCE):
            return message
        raise _NoAnswer(f"no answer in {format_duration(_PATIENCE)}")

    def _receive(self, seconds: float) -> dict[str, Any] | None:
        assert self._monitor and self._monitor.stdout
        pipe = self._monitor.stdout.fileno()
        while True:
            line, whole, rest = self._unread.partition(b"\n")
            if whole:
                self._unread = rest
                if line.startswith(b'{"'):  # or else a library has printed it
                    message: dict[str, Any] = json.loads(line)
                    if "error" in message:
                        raise _NoAnswer(message["error"])
                    return message
            elif not readable([pipe], seconds):
                return None
            elif data := real.read(pipe, 1 << 16):
                self._unread += data
            else:
                raise _NoAnswer(f"its process ended with {processes.describe_exit(self._monitor.wait(1))}")

    @contextlib.contextmanager
    def _advisory(self) -> Iterator[None]:
        try:
            yield
        except (_NoAnswer, OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
            unset = "" if self.dealt else f", and {gpus.VISIBLE} stays unset"
            self._emit(Notice(f"device memory is not being measured{unset}: NVML: {error}"))
            self.close()

    def close(self) -> None:
        if monitor := self._monitor:
            self._monitor = None
            monitor.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                monitor.communicate(timeout=1)
        for row in self._rows:
            row[SAMPLED] = 0


def _is_certain(candidates: Sequence[Gpu]) -> bool:
    return len({gpu.memory_id for gpu in candidates}) == 1
