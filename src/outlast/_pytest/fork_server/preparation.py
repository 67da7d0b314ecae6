"""What a new fork server does once, so that no worker has to."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import pytest

from outlast._pytest.common import heap
from outlast._pytest.common.descriptors import Descriptor
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.common.writers import Writers
from outlast._pytest.compat import reporters, warm_up, xdist
from outlast._pytest.compat.closing import ClosingCode
from outlast._pytest.compat.early_checks import EarlyChecks
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.fork_server.server import Workers
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.worker import isolation, spawned
from outlast._pytest.worker.loop import Collected, Worker
from outlast._pytest.worker.overwrites import Overwrites
from outlast._pytest.worker.session_end import SessionEnd


class Inherited(NamedTuple):
    """What the main process has noted while it collected."""

    path: list[str]  # `sys.path`, before the suite could change it
    randomness: Randomness
    early_checks: EarlyChecks
    offsets: Mapping[int, int]  # of the files that the suite has open, by descriptor
    written: Sequence[Descriptor]  # the suite's files, pipes and sockets that all forks write to
    writers: Writers
    closing_code: ClosingCode


def prepare(
    session: pytest.Session, scratch: Scratch, adapters: Sequence[Adapter], inherited: Inherited
) -> Workers:
    config = session.config
    xdist.stop_being_controller(config)
    reporters.mute_known(config)
    session_end = SessionEnd(session, inherited.closing_code, inherited.writers, inherited.written)
    collected = Collected(list(session.items), {})
    worker = Worker(session, collected, scratch, adapters, inherited.randomness, session_end)
    start_plugins = None
    if inherited.early_checks.reason_to_spawn():
        start_plugins = functools.partial(inherited.early_checks.start_again, session)
    heap.freeze()

    def run(spec: WorkerSpec) -> NoReturn:
        if spec.command:
            spawned.start(scratch, spec, config.invocation_params.dir, inherited.path)
        isolation.own_offsets(inherited.offsets)
        isolation.take_identity(config, spec)
        worker.run(spec, Overwrites(scratch.folder, spec, config.invocation_params.dir), start_plugins)

    def warm_up_for_failures() -> None:
        warm_up.index_modules()
        warm_up.describe_a_failure(config)
        heap.freeze()

    return Workers(run, warm_up_for_failures)
