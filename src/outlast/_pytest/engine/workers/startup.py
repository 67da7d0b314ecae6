"""What surrounds the workers' lives: shared fixtures, the scratch folder, and the fork server."""

import contextlib
from collections.abc import Iterator, Sequence

import pytest

from outlast._pytest.common import heap
from outlast._pytest.common.writers import Writers
from outlast._pytest.engine.collect import shared_fixtures
from outlast._pytest.engine.events import Events, Notice
from outlast._pytest.engine.model import Test
from outlast._pytest.engine.stopping import StopReasons
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.engine.workers import closing
from outlast._pytest.engine.workers.deadlines import Deadlines
from outlast._pytest.engine.workers.launcher import Launcher
from outlast._pytest.engine.workers.memory_watch import MemoryWatch
from outlast._pytest.engine.workers.pool import WorkerPool
from outlast._pytest.engine.workers.stalls import CURE, has_taken_a_rank
from outlast._pytest.engine.workers.start_method import StartMethod
from outlast._pytest.fork_server import preparation
from outlast._pytest.fork_server.server import Workers
from outlast._pytest.ipc import orphans
from outlast._pytest.ipc.scratch import Scratch


@contextlib.contextmanager
def worker_pool(
    suite: CollectedSuite,
    tests: Sequence[Test],
    launcher: Launcher,
    events: Events,
    stopping: StopReasons,
    *,
    jobs: int,
) -> Iterator[WorkerPool]:
    session, settings, collection, adapters, _ = suite
    interrupts, items = stopping.interrupts, [test.item for test in tests]
    slots = max(jobs, 2 if settings.diagnose else 1, *(test.ranks for test in tests))
    if all(test.uses_mpi or not test.ranks for test in tests):
        collection.disregard_rank_variables()
    mpi_items = [test.item for test in tests if test.ranks and test.uses_mpi]
    method = StartMethod(session.config, settings, collection, jobs)
    if not method.forks and has_taken_a_rank():
        raise pytest.UsageError(
            f"the suite has initialised MPI, which cannot be done again in a worker. {CURE}"
        )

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
            scratch = Scratch.create(slots + 1)
            stack.callback(scratch.remove)
            memory = MemoryWatch(has_limits=any(test.memory_limit for test in tests))
            pool = WorkerPool(
                suite, Deadlines(settings, tests), scratch, prepare, interrupts, events, memory=memory
            )
            stack.callback(pool.close)
            pool.open_channels(range(slots))
            method.look_again()
            # An agent's start-up has had a worker's name to read, and so has one whose node a plugin configures.
            is_named = hasattr(session.config, "workerinput") or suite.nodes.plugins_configure_them
            if method.allows_a_spare and not is_named:
                pool.open_channels([slots])
                pool.spare_slot = slots
            stack.enter_context(closing.probing(suite, scratch, writers, method.forks))
        except OSError as error:
            raise pytest.UsageError(f"outlast cannot start {jobs} workers: {error}") from None
        if mpi_items or not method.forks:
            closing.claim_files(scratch, inherited.written)
            fixtures = method.carry_fixtures(mpi_items if method.forks else items)
            launcher.leave_invocation(scratch, adapters, collection, fixtures)
        if not method.forks:
            launcher.spawn_from_now_on()
        events.emit(method.notice(pool.preload(launcher.preload(collection)) if method.preloads else None))
        yield pool
        writers.flush()
        closing.share_claimed_files(scratch, inherited.written)
        closing.weigh_endings(suite, pool, launcher, events, stopping)
