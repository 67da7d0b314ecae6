"""Which fork server is in use: the copy of the main process, or a preloading one for as long as that works."""

import _socket
import os
import time
from collections.abc import Callable
from typing import Any

from outlast._pytest.common.output import read_path_cut
from outlast._pytest.engine.events import Events, Notice
from outlast._pytest.engine.interrupts import Interrupts
from outlast._pytest.engine.workers.fork_client import ForkClient, ForkServerDied
from outlast._pytest.engine.workers.stalls import Stall
from outlast._pytest.fork_server import preloaded
from outlast._pytest.fork_server.server import ForkServer, Workers
from outlast._pytest.ipc import orphans
from outlast._pytest.ipc.messages import Preloaded, Role, WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._system import processes
from outlast._system.unpatched import readable


class Servers:
    def __init__(
        self, prepare: Callable[[], Workers], scratch: Scratch, interrupts: Interrupts, events: Events
    ) -> None:
        self._prepare, self._scratch, self._interrupts, self._emit = prepare, scratch, interrupts, events.emit
        self.suite_processes = processes.own_descendants()
        self._preload: tuple[preloaded.Preload, float, Stall] | None = None
        self._preloaded: Preloaded | None = None
        self._proven = False  # a preloaded worker has got as far as its tests
        self.current = ForkClient(self._serve)

    def _serve(self, main: _socket.socket, mask: set[Any]) -> None:
        ForkServer(main, self._prepare(), mask, os.getpgrp()).serve(
            self.suite_processes, self._scratch.folder
        )

    def preload(self, preload: preloaded.Preload, limit: float, stall: Stall) -> Preloaded | None:
        """Start a preloading server, with no worker alive.

        If it dies, stalls or outlasts `limit`, workers are spawned.
        """
        self._scratch.repair()
        folder, give_up = self._scratch.folder, time.monotonic() + limit
        server = ForkClient(
            lambda main, mask: preloaded.start(preload, folder, main, mask, self.suite_processes),
            outlives_us=False,
        )
        self._preloaded = None
        try:
            while not (self._preloaded or self._interrupts.received) and time.monotonic() < give_up:
                server.wake()
                if stall.is_stalled(server.pid):
                    break
                if readable([server.socket.fileno()], 0.1):
                    self._preloaded = next(
                        (each for each in server.receive() if isinstance(each, Preloaded)), None
                    )
        except ForkServerDied:
            pass
        if self._preloaded:
            self.current, server = server, self.current
        processes.end(lambda: processes.descendants(server.pid), grace=0)
        server.close()
        self._preload = (preload, limit, stall) if self._preloaded else None
        return self._preloaded

    def replace(self) -> None:
        """Start a new fork server after the death of the last."""
        self.current = ForkClient(self._serve)
        if self._preload:
            self.preload(*self._preload)

    def start_worker(self, spec: WorkerSpec) -> WorkerSpec:
        environment = spec.environment | {orphans.MARK: str(self._scratch.folder)}
        is_preloaded = bool(self._preload) and spec.role is not Role.LAUNCHER
        spec = spec._replace(preloaded=is_preloaded, environment=environment)
        self.current.start_worker(spec)
        return spec

    def note_start(self) -> None:
        self._proven = True

    def give_up_preloading(self, spec: WorkerSpec) -> bool:
        """Decide about a preloaded worker that has ended before its first test. Returns whether to spawn it instead."""
        note = self._scratch.path(spec.slot, "unfit")
        why = read_path_cut(note, 1000)
        note.unlink(missing_ok=True)
        if self._preload and (why or not self._proven):
            self._preload = None
            why = why or "a preloaded worker ended before its first test"
            self._emit(Notice(f"workers are spawned from now on, since {why}"))
        return not self._preload

    def close(self) -> None:
        self.current.close()
