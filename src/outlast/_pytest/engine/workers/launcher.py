"""What each worker is told as it starts."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from outlast._pytest.compat import internals, xdist
from outlast._pytest.compat.carried_fixtures import Carried
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.engine.collect.collection import Collection
from outlast._pytest.engine.model import Test
from outlast._pytest.engine.settings import Settings
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.fork_server.preloaded import Preload
from outlast._pytest.inputs.file_uses import FILE_USES
from outlast._pytest.inputs.start import OBSERVER
from outlast._pytest.ipc.messages import Recycling, Role, WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.worker import spawned, threads
from outlast._system.machine import usable_cpus


def with_threads(spec: WorkerSpec, settings: Settings, workers: int) -> WorkerSpec:
    """Apply --outlast-threads to a worker that is one of so many at once."""
    if settings.threads is None:
        return spec
    count = max(usable_cpus() // workers, 1) if settings.threads == "auto" else settings.threads
    return spec._replace(
        threads=count, environment=spec.environment | dict.fromkeys(threads.VARIABLES, str(count))
    )


class Launcher:
    def __init__(self, suite: CollectedSuite, tests: Sequence[Test], earlier_workers: int, jobs: int) -> None:
        """`earlier_workers` are those of a run that this one resumes."""
        session = self._session = suite.session
        self._settings, self._began = suite.settings, suite.collection.began
        self._number = earlier_workers
        self._has_timeouts = any(test.timeout for test in tests)
        self._jobs = jobs
        self._records = OBSERVER in session.config.stash
        self._command: list[str] = []
        self._environment: dict[str, str] = {}
        self._nodes = suite.nodes
        self._used_slots: set[int] = set()
        self._temp: Path | None = None
        with contextlib.suppress(OSError):  # the tests that want `tmp_path` will say what is wrong
            self._temp = internals.base_temp(session.config)

    @property
    def spawns(self) -> bool:
        return bool(self._command)

    def spawn_from_now_on(self) -> None:
        self._command = [*self._settings.runner_prefix, *spawned.python(spawned.__name__)]
        self._environment = spawned.common_hash_seed()

    def leave_invocation(
        self, scratch: Scratch, adapters: Sequence[Adapter], collection: Collection, fixtures: list[Carried]
    ) -> None:
        """Leave what a worker needs that collects again."""
        config = self._session.config
        invocation = spawned.Invocation(
            argv=sys.argv,
            arguments=list(config.invocation_params.args),
            absent_paths=collection.absent_paths,
            plugins=collection.given_plugins.carried,
            nodeids=[item.nodeid for item in self._session.items],
            deselected=[item.nodeid for item in set(collection.items) - set(self._session.items)],
            random_state=collection.randomness.start,
            plugin_data={adapter.name: adapter.data_for_spawned() for adapter in adapters},
            fixtures=fixtures,
            rewritten=collection.not_cached,
            hung=collection.hung,
        )
        spawned.leave_invocation(config, scratch, invocation)

    def preload(self, collection: Collection) -> Preload:
        """Describe the preloading server. Call it after `spawn_from_now_on`, whose workers are the fall-back."""
        plan = collection.imports.plan(collection.per_worker_variables, collection.fork_safety.readers)
        folder = self._session.config.invocation_params.dir
        return Preload(plan, folder, collection.path, sys.argv, dict(os.environ) | self._environment)

    def spec(self, slot: int, recycling: Recycling, role: Role = Role.TESTS) -> WorkerSpec:
        self._number += 1
        first = slot not in self._used_slots
        self._used_slots.add(slot)
        node = self._nodes.configure(self._number, slot)
        name = node.gateway.id
        environment = (
            self._environment
            | node.gateway.spec.env
            | {xdist.WORKER: name, xdist.WORKER_COUNT: str(node.workerinput["workercount"])}
        )
        if devices := self._settings.devices:
            environment |= devices.environment(slot)
        spec = WorkerSpec(
            self._number,
            slot,
            recycling,
            max_output=self._settings.max_output,
            temp=self._temp_of(name if first else f"{name}-{self._number}"),
            environment=environment,
            worker_input=node.workerinput,
            command=self._command,
            run_began=self._began,
            role=role,
            is_replacement=not first,
            has_timeouts=self._has_timeouts,
            main_pid=os.getpid(),
            records=self._records,
            journal=self._session.config.stash[FILE_USES].journal,
            hears_lookups=self._settings.resume,
        )
        return with_threads(spec, self._settings, self._jobs)

    def control_for(self, worker: WorkerSpec) -> WorkerSpec:
        self._number += 1
        temp = self._temp_of(f"{worker.name}-{self._number}")
        if worker.rank:  # a control has no peers to wait for
            kept = {
                name: value for name, value in worker.environment.items() if name not in worker.rank.variables
            }
            command = (
                [*self._settings.runner_prefix, *spawned.python(spawned.__name__)] if worker.collects else []
            )
            worker = worker._replace(rank=None, environment=kept, command=command)
        return worker._replace(number=self._number, temp=temp, role=Role.EXPERIMENT, control_of=worker.number)

    def _temp_of(self, name: str) -> str | None:
        return str(self._temp / name) if self._temp else None
