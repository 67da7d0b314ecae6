"""Setting the worker pool up after collection: shared fixtures, the scratch folder, and fork or spawn."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from outlast._pytest.common import heap
from outlast._pytest.compat import xdist
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.fork_server import preparation
from outlast._pytest.fork_server.server import RunWorker
from outlast._pytest.ipc.channel import Scratch
from outlast._pytest.main.collect import shared_fixtures
from outlast._pytest.main.collect.collection import Collection
from outlast._pytest.main.events import Events, Notice
from outlast._pytest.main.interrupts import Interrupts
from outlast._pytest.main.settings import Settings
from outlast._pytest.main.workers.launcher import Launcher
from outlast._pytest.main.workers.pool import WorkerPool


@contextlib.contextmanager
def worker_pool(
    session: pytest.Session,
    settings: Settings,
    collection: Collection,
    items: Sequence[pytest.Item],
    jobs: int,
    launcher: Launcher,
    adapters: Sequence[Adapter],
    interrupts: Interrupts,
    events: Events,
) -> Iterator[WorkerPool]:
    safety = collection.fork_safety
    automatic = settings.start == "auto" and not settings.runner_prefix
    slots = max(jobs, 2 * settings.diagnose)
    why = _reason_to_spawn(settings, collection, jobs)
    if why and settings.share_fixtures:
        raise shared_fixtures.refuse_with_spawn(why, automatic)

    def prepare() -> RunWorker:
        collection.gc_thresholds.restore()
        interrupts.restore()
        return preparation.prepare(session, scratch, adapters, collection.randomness, collection.path)

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            shared_fixtures.set_up(items, settings.share_fixtures, safety, interrupts, events)
        )
        collection.randomness.collected()
        heap.freeze()
        try:
            folder = Path(tempfile.mkdtemp(prefix="outlast-")).resolve()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            scratch = Scratch.create(folder, slots)
            stack.callback(os.close, scratch.wakeup)
            pool = WorkerPool(settings, scratch, prepare, interrupts, events)
            stack.callback(pool.close)
            pool.open_channels(slots)
        except OSError as error:
            raise pytest.UsageError(f"outlast cannot start {jobs} workers: {error}") from None
        why = why or (safety.native() if automatic else None)
        if why and settings.share_fixtures:
            raise shared_fixtures.refuse_with_spawn(why, automatic)
        if why:
            launcher.spawn_from_now_on(scratch, adapters, collection.randomness)
        workers = f"{jobs} worker{'s' * (jobs > 1)}"
        if why and automatic:
            events.emit(Notice(f"{workers}, spawned because a fork is unsafe: {why}"))
        else:
            events.emit(Notice(f"{workers}, {'spawned' if why else 'forked'}", routine=True))
        yield pool


def _reason_to_spawn(settings: Settings, collection: Collection, jobs: int) -> str | None:
    if settings.runner_prefix:
        return "--outlast-runner-prefix asks for it"
    if settings.start != "auto":
        return "--outlast-start asks for it" if settings.start == "spawn" else None
    for variable, module in collection.fork_safety.readers.items():
        if jobs > 1 or variable != xdist.WORKER:
            return f"{module} reads {variable} before the workers start"
    return collection.fork_safety.python_thread()
