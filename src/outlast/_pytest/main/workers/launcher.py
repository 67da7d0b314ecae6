"""What each worker is told as it starts."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import internals, xdist
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.channel import Scratch
from outlast._pytest.ipc.messages import Recycling, WorkerSpec
from outlast._pytest.main.settings import Settings
from outlast._pytest.worker import spawned


class Launcher:
    def __init__(self, session: pytest.Session, settings: Settings, jobs: int, earlier_workers: int) -> None:
        """`earlier_workers` are those of a run that this one resumes."""
        self._session, self._settings, self._jobs, self._number = session, settings, jobs, earlier_workers
        self._command: list[str] = []
        self._environment: dict[str, str] = {}
        self._inputs: dict[int, dict[str, Any]] = {}
        self._temp: Path | None = None
        with contextlib.suppress(OSError):  # the tests that want `tmp_path` will say what is wrong
            self._temp = internals.base_temp(session.config)

    def spawn_from_now_on(
        self, scratch: Scratch, adapters: Sequence[Adapter], randomness: Randomness
    ) -> None:
        config = self._session.config
        invocation = spawned.Invocation(
            sys.argv,
            list(config.invocation_params.args),
            [plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)],
            [item.nodeid for item in self._session.items],
            randomness.start,
            {adapter.name: adapter.data_for_spawned() for adapter in adapters},
        )
        self._command = spawned.command(config, scratch, invocation, self._settings.runner_prefix)
        self._environment = spawned.common_hash_seed()

    def spec(
        self, slot: int, recycling: Recycling, start_after: tuple[int, float] | None = None
    ) -> WorkerSpec:
        self._number += 1
        first = slot not in self._inputs
        if first:
            self._inputs[slot] = xdist.worker_input(self._session.config, slot, self._jobs)
        name = self._inputs[slot]["workerid"]
        environment = self._environment | {xdist.WORKER: name, xdist.WORKER_COUNT: str(self._jobs)}
        if devices := self._settings.devices:
            environment[devices.variable] = devices.names[slot % len(devices.names)]
        temp = str(self._temp / (name if first else f"{name}-{self._number}")) if self._temp else None
        identity = (temp, environment, self._inputs[slot])
        return WorkerSpec(
            self._number, slot, recycling, self._settings.max_output, *identity, self._command, start_after
        )
