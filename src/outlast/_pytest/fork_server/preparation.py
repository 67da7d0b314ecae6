"""What a new fork server does once, so that no worker has to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import pytest

from outlast._pytest.common import heap
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import interpreter, reporters, xdist
from outlast._pytest.compat.early_checks import EarlyChecks
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.fork_server.server import RunWorker
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.worker import isolation, spawned
from outlast._pytest.worker.loop import Collected, Worker


class Inherited(NamedTuple):
    """What the main process has noted while it collected."""

    path: list[str]  # `sys.path`, before the suite could change it
    randomness: Randomness
    early_checks: EarlyChecks
    offsets: Mapping[int, int]  # of the files that the suite has open, by descriptor


def prepare(
    session: pytest.Session, scratch: Scratch, adapters: Sequence[Adapter], inherited: Inherited
) -> RunWorker:
    config = session.config
    interpreter.forget_exit_handlers()
    xdist.stop_being_controller(config)
    reporters.mute_known(config)
    worker = Worker(session, Collected(list(session.items), {}), scratch, adapters, inherited.randomness)
    heap.freeze()

    def run(spec: WorkerSpec) -> NoReturn:
        if spec.command:
            spawned.start(scratch, spec, config.invocation_params.dir, inherited.path)
        isolation.own_offsets(inherited.offsets)
        isolation.take_identity(config, spec)
        worker.run(spec, lambda: inherited.early_checks.start_again(session))

    return run
