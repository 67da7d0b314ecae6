"""Setting the worker pool up after collection: shared fixtures, the scratch folder, and the fork server."""

import contextlib
from collections.abc import Iterator, Sequence

import pytest

from outlast._pytest.common import heap
from outlast._pytest.fork_server import preparation
from outlast._pytest.fork_server.server import RunWorker
from outlast._pytest.ipc import orphans
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.main.collect import shared_fixtures
from outlast._pytest.main.context import Context
from outlast._pytest.main.events import Notice
from outlast._pytest.main.workers.launcher import Launcher
from outlast._pytest.main.workers.pool import WorkerPool
from outlast._pytest.main.workers.start_method import StartMethod


@contextlib.contextmanager
def worker_pool(
    context: Context, items: Sequence[pytest.Item], jobs: int, launcher: Launcher
) -> Iterator[WorkerPool]:
    session, settings, collection, adapters, _, events, interrupts, _ = context
    slots = max(jobs, 2 * settings.diagnose)
    method = StartMethod(session.config, settings, collection, jobs)

    def prepare() -> RunWorker:
        collection.gc_thresholds.restore()
        interrupts.restore()
        return preparation.prepare(session, scratch, adapters, inherited)

    for process in orphans.end_abandoned():
        events.emit(Notice(f"ending {process}, which a killed run left"))
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            shared_fixtures.set_up(items, settings.share_fixtures, collection.look, interrupts, events)
        )
        collection.randomness.collected()
        offsets = collection.open_files.offsets()
        inherited = preparation.Inherited(
            collection.path, collection.randomness, collection.early_checks, offsets
        )
        heap.freeze()
        try:
            scratch = Scratch.create(slots)
            stack.callback(scratch.remove)
            pool = WorkerPool(settings, scratch, prepare, interrupts, events)
            stack.callback(pool.close)
            pool.open_channels(slots)
        except OSError as error:
            raise pytest.UsageError(f"outlast cannot start {jobs} workers: {error}") from None
        method.look_at_threads()
        if not method.forks:
            launcher.spawn_from_now_on(scratch, adapters, collection, method.carry_fixtures(items))
        events.emit(method.notice(pool.preload(launcher.preload(collection)) if method.preloads else None))
        yield pool
