"""What a new fork server does once, so that no worker has to."""

from collections.abc import Sequence
from typing import NoReturn

import pytest

from outlast._pytest.common import heap
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import interpreter, reporters
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.fork_server.server import RunWorker
from outlast._pytest.ipc.channel import Scratch
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.worker import isolation, spawned
from outlast._pytest.worker.loop import Collected, Worker


def prepare(
    session: pytest.Session,
    scratch: Scratch,
    adapters: Sequence[Adapter],
    randomness: Randomness,
    path: list[str],
) -> RunWorker:
    """`path` is `sys.path` as it was before the suite could change it."""
    config = session.config
    interpreter.forget_exit_handlers()
    reporters.mute_all(config)
    worker = Worker(session, Collected(session.items, {}), scratch, adapters, randomness)
    heap.freeze()

    def run(spec: WorkerSpec) -> NoReturn:
        if spec.command:
            spawned.start(scratch, spec, config.invocation_params.dir, path)
        isolation.take_identity(config, spec)
        worker.run(spec)

    return run
