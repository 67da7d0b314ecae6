"""What each worker is told as it starts, and how the template makes one. Main process, then template."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest

from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import internals
from outlast._pytest.compat import xdist as foreign
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.fork_server.server import RunWorker
from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.channel import Scratch
from outlast._pytest.main.interrupts import Interrupts
from outlast._pytest.main.settings import Settings
from outlast._pytest.worker import isolation as isolate
from outlast._pytest.worker import spawned
from outlast._pytest.worker.loop import Worker


class Hiring:
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        jobs: int,
        adapters: Sequence[Adapter],
        randomness: Randomness,
        path: list[str],
    ) -> None:
        """`path` is `sys.path` as it was before the suite could change it."""
        self.number = 0
        self._session, self._settings, self._jobs = session, settings, jobs
        self._adapters, self._randomness, self._path = adapters, randomness, path
        self._command: list[str] = []
        self._environment: dict[str, str] = {}
        self._inputs: dict[int, dict[str, Any]] = {}
        self._temp: Path | None = None
        with contextlib.suppress(OSError):  # the tests that want `tmp_path` will say what is wrong
            self._temp = internals.base_temp(session.config)

    def prepare_template(self, scratch: Scratch, interrupts: Interrupts) -> RunWorker:
        interrupts.restore()
        session, config = self._session, self._session.config
        isolate.forget_exit_handlers()
        isolate.mute_recorders(config)
        worker = Worker(session, session.items, {}, scratch, self._adapters, self._randomness)
        isolate.freeze_heap()

        def run(brief: wire.Brief) -> NoReturn:
            if brief.command:
                spawned.start(scratch, brief, config.invocation_params.dir, self._path)
            isolate.take_identity(config, brief)
            worker.run(brief)

        return run

    def spawn_from_now_on(self, scratch: Scratch) -> None:
        config = self._session.config
        invocation = spawned.Invocation(
            sys.argv,
            list(config.invocation_params.args),
            [plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)],
            [item.nodeid for item in self._session.items],
            self._randomness.start,
            {adapter.name: adapter.note_for_spawned() for adapter in self._adapters},
        )
        self._command = spawned.command(config, scratch, invocation, self._settings.runner_prefix)
        self._environment = spawned.common_hash_seed()

    def brief(
        self,
        slot: int,
        recycle: str,
        batch_size: int | None = None,
        max_rss: int | None = None,
        meet: tuple[int, float] | None = None,
    ) -> wire.Brief:
        self.number += 1
        first = slot not in self._inputs
        if first:
            self._inputs[slot] = foreign.worker_input(self._session.config, slot, self._jobs)
        name = self._inputs[slot]["workerid"]
        environment = self._environment | {foreign.WORKER: name, foreign.WORKER_COUNT: str(self._jobs)}
        if devices := self._settings.devices:
            environment[devices.variable] = devices.names[slot % len(devices.names)]
        temp = str(self._temp / (name if first else f"{name}-{self.number}")) if self._temp else None
        limits = (recycle, batch_size, max_rss, self._settings.max_output)
        return wire.Brief(
            self.number, slot, *limits, temp, environment, self._inputs[slot], self._command, meet
        )
