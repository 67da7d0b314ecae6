"""What surrounds the workers' lives: shared fixtures, the scratch folder, the fork server, and the session's end."""

import contextlib
import functools
import os
import signal
from collections.abc import Iterator, Sequence

import psutil
import pytest

from outlast._pytest.common import heap
from outlast._pytest.common.descriptors import Descriptor, append_from_now_on
from outlast._pytest.common.writers import Writers
from outlast._pytest.ending import probe
from outlast._pytest.fork_server import preparation
from outlast._pytest.fork_server.server import Workers, fork
from outlast._pytest.ipc import orphans
from outlast._pytest.ipc.claims import START_UP, Claim, Claims
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.main.collect import shared_fixtures
from outlast._pytest.main.context import Context
from outlast._pytest.main.events import Notice
from outlast._pytest.main.model import Test
from outlast._pytest.main.schedule.executor import Stop
from outlast._pytest.main.workers.deadlines import Deadlines
from outlast._pytest.main.workers.endings import Endings
from outlast._pytest.main.workers.launcher import Launcher
from outlast._pytest.main.workers.pool import WorkerPool
from outlast._pytest.main.workers.shares import Shares
from outlast._pytest.main.workers.start_method import StartMethod
from outlast._system import processes
from outlast._system.unpatched import real


@contextlib.contextmanager
def worker_pool(
    context: Context, tests: Sequence[Test], jobs: int, launcher: Launcher
) -> Iterator[WorkerPool]:
    session, settings, collection, adapters = (
        context.session,
        context.settings,
        context.collection,
        context.adapters,
    )
    events, interrupts, items = context.events, context.interrupts, [test.item for test in tests]
    slots = max(jobs, 2) if settings.diagnose else jobs
    method = StartMethod(session.config, settings, collection, jobs)

    def prepare() -> Workers:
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
        writers = Writers(ignored=collection.open_files.not_the_suites())
        writers.flush()
        inherited = preparation.Inherited(
            path=collection.path,
            randomness=collection.randomness,
            early_checks=collection.early_checks,
            offsets=collection.open_files.offsets(),
            written=collection.open_files.written(),
            writers=writers,
            closing_code=collection.closing_code,
        )
        heap.freeze()
        try:
            scratch = Scratch.create(slots)
            stack.callback(scratch.remove)
            pool = WorkerPool(context, Deadlines(settings, tests), scratch, prepare)
            stack.callback(pool.close)
            pool.open_channels(slots)
            method.look_again()
            stack.enter_context(_probing(context, scratch, writers))
        except OSError as error:
            raise pytest.UsageError(f"outlast cannot start {jobs} workers: {error}") from None
        if not method.forks:
            _claim(scratch, inherited.written)
            launcher.spawn_from_now_on(scratch, adapters, collection, method.carry_fixtures(items))
        events.emit(method.notice(pool.preload(launcher.preload(collection)) if method.preloads else None))
        yield pool
        writers.flush()
        _share_claimed(scratch, inherited.written)
        _weigh_endings(context, pool, launcher)


@contextlib.contextmanager
def _probing(context: Context, scratch: Scratch, writers: Writers) -> Iterator[None]:
    collection = context.collection
    code = collection.closing_code
    if not (code.has_steps or code.has_exit_handlers):
        yield
        return
    lock = probe.claim(
        scratch.folder, collection.early_checks.aware_files() | collection.fork_safety.reader_files
    )
    try:
        pid = fork(functools.partial(probe.rehearse, context.session, code, writers, scratch.folder, lock))
    finally:
        os.close(lock)
    process = psutil.Process(pid)
    try:
        yield
    finally:
        processes.send([process], signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            real.waitpid(pid, 0)


def _claim(scratch: Scratch, written: Sequence[Descriptor]) -> None:
    """Each worker's own start-up will open these files again."""
    for descriptor in written:
        if descriptor.is_file:
            with Claims(scratch.folder).locked(descriptor.path) as held:
                held.claim = Claim(descriptor.path, "main-0", os.getpid(), START_UP, is_open=True)


def _share_claimed(scratch: Scratch, written: Sequence[Descriptor]) -> None:
    """What this process writes from now on must not land on what the workers have written."""
    shared = {claim.path for claim in Claims(scratch.folder).all() if claim.is_shared}
    for descriptor in written:
        with contextlib.suppress(OSError):  # it has been closed
            if descriptor.path in shared:
                append_from_now_on(descriptor)


def _weigh_endings(context: Context, pool: WorkerPool, launcher: Launcher) -> None:
    def run_control(worker: WorkerSpec) -> WorkerSpec | None:
        spec = launcher.control_for(worker)
        return spec if pool.run_without_tests(spec, lambda: context.must_stop() >= Stop.INTERRUPT) else None

    shares = Shares(context)
    endings = Endings(pool.scratch.folder, context.events, shares, run_control)
    endings.weigh(list(pool.gone))
    claims = Claims(pool.scratch.folder)
    claims.restore()
    shares.keep(claims.all())
    endings.carry_out_effects()
    if status := endings.status:
        context.collection.afterwards.add(functools.partial(_fail, context.session, status), at_exit=False)


def _fail(session: pytest.Session, status: int) -> None:
    """Last of all, since the same hook has seen nothing wrong here, and may have set the status to 0."""
    if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        session.exitstatus = status
