"""This machine's devices, workers and diagnoses: all of a run on one machine, or an agent's part in one on several."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

from outlast._ledger.history import Known
from outlast._pytest.ipc.channel import FAILURE_ENDS_WORKER, FRESH, GROUP_GOES_ON, INDEX_SHIFT
from outlast._pytest.ipc.messages import Recycling, WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.main import events as ev
from outlast._pytest.main.context import Context
from outlast._pytest.main.model import Attempt, Finding, Test
from outlast._pytest.main.schedule import plan
from outlast._pytest.main.schedule.controller import Controller
from outlast._pytest.main.schedule.executor import Executor
from outlast._pytest.main.schedule.memory import MemoryPressure
from outlast._pytest.main.workers.devices import LocalDevices
from outlast._pytest.main.workers.executor import LocalExecutor, Policy
from outlast._pytest.main.workers.launcher import Launcher
from outlast._pytest.main.workers.memory_watch import MemoryWatch
from outlast._pytest.main.workers.startup import worker_pool
from outlast._scheduler.model import Lease, Pool, Unit


class ThisMachine:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._devices = LocalDevices(context.settings.devices, context.events.emit)

    def plan(self, tests: list[Test], known: Mapping[str, Known], may_reorder: bool) -> list[Unit[Test]]:
        devices = self._devices
        devices.find()
        settings = dataclasses.replace(self._context.settings, devices=devices.dealt)
        self._context = self._context._replace(settings=settings)
        self.jobs = 1 if settings.stepwise else plan.count_workers(settings, len(tests), devices.found)
        self._plan = plan.make_plan(tests, settings, self.jobs, known, may_reorder, devices.found)
        self._items = [test.item for test in tests]
        self._context.nodes.set_up(self.jobs)
        return self._plan.units

    @contextlib.contextmanager
    def started(self, earlier_workers: int) -> Iterator[Scratch | None]:
        context = self._context
        self._launcher = Launcher(
            context.session, context.settings, context.nodes, self.jobs, earlier_workers
        )
        with worker_pool(context, self._items, self.jobs, self._launcher) as self.pool:
            yield self.pool.scratch

    @property
    def forks(self) -> bool:
        return not self._launcher.spawns

    def announce_failures(self, count: int) -> None:
        self.pool.announce_failures(count)

    def run(
        self,
        units: Sequence[Unit[Test]],
        emit: Callable[[object], None],
        wrap: Callable[[Executor], Executor] = lambda executor: executor,
    ) -> None:
        """An agent passes no units, and `wrap`s the executor in one that adds them as they come."""
        settings, the_plan = self._context.settings, self._plan

        def spec(lease: Lease[Test]) -> WorkerSpec:
            when = "failure" if lease.quiet and settings.recycle == "never" else settings.recycle
            return self._launcher.spec(lease.slot, Recycling(when, settings.batch_size, the_plan.max_rss))

        def entry(test: Test) -> int:
            # Where a failure decides what happens next, its worker must not run ahead of the decision.
            decisive = settings.stepwise or (settings.retry_at_once and test.retries > 0)
            return (
                test.index << INDEX_SHIFT
                | FRESH * test.fresh
                | GROUP_GOES_ON * test.group_goes_on
                | FAILURE_ENDS_WORKER * decisive
            )

        self._devices.start_sampling(self.pool.scratch, self.jobs)
        watch = MemoryWatch(self._devices, the_plan.vram_limit)
        Controller(
            wrap(LocalExecutor(self.pool, Policy(spec, entry, fresh_retries=settings.diagnose), watch)),
            the_plan.pool,
            emit,
            self._context.must_stop,
            MemoryPressure(self._context.events).is_short if the_plan.pool.slots > 1 else bool,
            settings.retry_at_once,
            settings.limits.retries_in_all,
        ).run(units)
        self._devices.pass_on_notices()

    def run_again(self, tests: list[Test]) -> list[Attempt]:
        attempts: list[Attempt] = []

        def emit(event: object) -> None:
            if isinstance(event, ev.AttemptEnded):
                attempts.extend([event.attempt] * event.final)
            elif not isinstance(event, ev.TestSettled):
                self._context.events.emit(event)

        policy = Policy(
            lambda _: self._launcher.spec(0, Recycling("never")), lambda test: test.index << INDEX_SHIFT, True
        )
        units = [Unit(test, rank, group=test.group) for rank, test in enumerate(tests)]
        Controller(LocalExecutor(self.pool, policy), Pool(1), emit, self._context.must_stop).run(units)
        return attempts

    def explain(
        self, failures: Sequence[Sequence[Attempt]], attempts: Sequence[Attempt]
    ) -> Iterator[tuple[Test, Finding]]:
        from outlast._pytest.main.diagnose.experiments import Diagnosis

        budget = self._context.settings.diagnose_budget
        diagnosis = Diagnosis(self.pool, self._launcher, self._context.interrupts, attempts, budget)
        for done, own in enumerate(failures):
            yield own[0].test, diagnosis.explain(own, len(failures) - done)

    def close(self) -> None:
        self._devices.close()
