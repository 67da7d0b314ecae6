"""This machine's devices, workers and diagnoses: all of a run on one machine, or an agent's part in one on several."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from outlast._ledger.history import Known
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.affected.credit import Credit
from outlast._pytest.engine.model import Attempt, Finding, Test
from outlast._pytest.engine.schedule import plan
from outlast._pytest.engine.schedule.controller import Controller, MemoryPressure
from outlast._pytest.engine.schedule.executor import Executor
from outlast._pytest.engine.schedule.second_opinions import (
    SecondOpinions,
    failure_is_final,
    may_follow_a_failure,
)
from outlast._pytest.engine.schedule.stress import Stress
from outlast._pytest.engine.settings import StressLimit
from outlast._pytest.engine.stopping import StopReasons
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.engine.workers.devices import LocalDevices
from outlast._pytest.engine.workers.executor import LocalExecutor, Policy
from outlast._pytest.engine.workers.launcher import Launcher
from outlast._pytest.engine.workers.spare import Spare
from outlast._pytest.engine.workers.startup import worker_pool
from outlast._pytest.inputs.start import OBSERVER
from outlast._pytest.ipc import channel
from outlast._pytest.ipc.claims import Claims
from outlast._pytest.ipc.messages import ExitReason, Recycling, Role, StopKind, StopRequest, WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._scheduler.model import Lease, Pool, Unit


class ThisMachine:
    def __init__(self, suite: CollectedSuite, events: ev.Events, stopping: StopReasons) -> None:
        self._suite, self._events, self._stopping = suite, events, stopping
        self._devices = LocalDevices(suite.settings.devices, events.emit)
        events.on(ev.Tick, lambda _: self._devices.pass_on_notices())

    def plan(self, tests: list[Test], known: Mapping[str, Known], may_reorder: bool) -> list[Unit[Test]]:
        devices = self._devices
        devices.find()
        settings = dataclasses.replace(self._suite.settings, devices=devices.dealt)
        self._suite = self._suite._replace(settings=settings)
        processes = sum(test.ranks or 1 for test in tests)
        if settings.stress:
            processes *= int(min(settings.stress.runs, 1 << 20))
        self.jobs = 1 if settings.stepwise else plan.count_workers(settings, processes, devices.found)
        self._plan = plan.make_plan(tests, settings, self.jobs, known, may_reorder, devices.found)
        self._tests = tests
        self._suite.nodes.set_up(self.jobs)
        return self._plan.units

    @contextlib.contextmanager
    def started(self, earlier_workers: int) -> Iterator[Scratch | None]:
        self._credit = Credit(self._events) if OBSERVER in self._suite.session.config.stash else None
        self._launcher = Launcher(self._suite, self._tests, earlier_workers, self.jobs)
        with worker_pool(
            self._suite, self._tests, self._launcher, self._events, self._stopping, jobs=self.jobs
        ) as self.pool:
            yield self.pool.scratch

    @property
    def forks(self) -> bool:
        return not self._launcher.spawns

    def announce_failures(self, count: int) -> None:
        self.pool.announce_failures(count)

    def run(self, units: Sequence[Unit[Test]], emit: Callable[[object], None]) -> None:
        settings = self._suite.settings
        self._devices.start_sampling(self.pool.scratch, self.jobs)
        if settings.stress:
            self._stress(units, settings.stress, emit)
        # A wrapper judges a whole worker, and a run that a failure can stop must know at once.
        elif self.forks or settings.recycle_given or settings.retry_at_once or settings.runner_prefix:
            self._run_tests(units, emit)
        else:
            opinions = SecondOpinions(emit)
            self._run_tests(units, opinions.emit, may_go_on=True)
            opinions.settle(
                self._try_alone, lambda tests, emit: self._run_tests(self._new_units(tests), emit)
            )
        self._devices.pass_on_notices()

    def serve(self, emit: Callable[[object], None], wrap: Callable[[Executor], Executor]) -> None:
        """Run tests for the main process, in an agent. `wrap` makes an executor that adds them as they come."""
        self._devices.start_sampling(self.pool.scratch, self.jobs)
        self._control(wrap(self._executor(may_go_on=False)), self._plan.pool, emit).run([])
        self._devices.pass_on_notices()

    def _run_tests(
        self, units: Sequence[Unit[Test]], emit: Callable[[object], None], may_go_on: bool = False
    ) -> None:
        self._control(self._executor(may_go_on), self._plan.pool, emit).run(units)

    def _stress(
        self, units: Sequence[Unit[Test]], limit: StressLimit, emit: Callable[[object], None]
    ) -> None:
        stress = Stress(units, limit, self.jobs, self._suite.session.config.option.maxfail or 1, emit)

        def spec(lease: Lease[Test]) -> WorkerSpec:
            # What the first round has gathered for the session's end, the later ones would only gather again.
            role = Role.EXPERIMENT if stress.is_repeat(lease.units[0].payload) else Role.TESTS
            return self._launcher.spec(lease.slot, Recycling("failure"), role)

        def note(event: object) -> None:
            stress.emit(event)
            if isinstance(event, ev.WorkerExited):
                self._suite.nodes.forget(event.number)
                gone = self.pool.gone[event.number]
                is_needed = gone.collects or gone.role is Role.TESTS
                if (
                    not is_needed
                    and event.last_message
                    and event.last_message.reason is not ExitReason.FAILURE
                ):
                    self.pool.forget(gone)

        policy = Policy(
            spec, self._entry, fresh_retries=True, fresh_leases=True, vram_limit=self._plan.vram_limit
        )
        executor = LocalExecutor(self.pool, policy)
        pool = dataclasses.replace(self._plan.pool, longest_lease=1)
        self._control(executor, pool, note).run(stress.more(), stress.more)
        stress.finish()

    def _control(self, executor: Executor, pool: Pool, emit: Callable[[object], None]) -> Controller:
        settings = self._suite.settings
        return Controller(
            executor,
            pool,
            emit,
            self._stopping.must_stop,
            memory_is_short=MemoryPressure(self._events).is_short if pool.slots > 1 else None,
            retry_at_once=settings.retry_at_once,
            retries_in_all=settings.limits.retries_in_all,
        )

    def _executor(self, may_go_on: bool) -> LocalExecutor:
        settings = self._suite.settings

        def spec(lease: Lease[Test]) -> WorkerSpec:
            when = "failure" if lease.quiet and settings.recycle == "never" else settings.recycle
            credit = self._credit.seconds if self._credit and when != "never" else None
            return self._launcher.spec(
                lease.slot, Recycling(when, settings.batch_size, self._plan.max_rss, may_go_on, credit)
            )

        slot = self.pool.spare_slot
        spare = None if slot is None else Spare(self.pool, self._launcher, slot, self.jobs)
        policy = Policy(spec, self._entry, fresh_retries=settings.diagnose, vram_limit=self._plan.vram_limit)
        return LocalExecutor(self.pool, policy, spare)

    def _entry(self, test: Test) -> int:
        settings = self._suite.settings
        flags = {
            channel.FRESH: test.fresh,
            channel.GROUP_GOES_ON: test.group_goes_on,
            # Where a failure decides what happens next, its worker must not run ahead of the decision.
            channel.FAILURE_ENDS_WORKER: settings.stepwise or (settings.retry_at_once and test.retries > 0),
            channel.FAILURE_IS_FINAL: failure_is_final(test),
            # A long test is worth a new worker, since it might have to run twice.
            channel.MAY_FOLLOW_FAILURE: may_follow_a_failure(test) and test.seconds < self.pool.first_start,
        }
        return test.index << channel.INDEX_SHIFT | sum(flag for flag, is_set in flags.items() if is_set)

    def _new_units(self, tests: Sequence[Test]) -> list[Unit[Test]]:
        """Make the scheduler's units for tests that have run once already."""
        return [
            Unit(test, rank, needs=test.needs, exclusive=test.serial, cost=test.seconds, processes=test.ranks)
            for rank, test in enumerate(sorted(tests, key=lambda test: test.index))
        ]

    def _try_alone(self, tests: Sequence[Test], in_forks: bool) -> list[Attempt]:
        """Run each test in a process in which no other has run. The attempts are kept from the results.

        That is a new worker that collects only the test's file or, `in_forks`, a fork of one that collects all theirs.
        """
        attempts: list[Attempt] = []
        files = tuple(dict.fromkeys(str(test.item.path) for test in tests))

        def spec(lease: Lease[Test]) -> WorkerSpec:
            whole = self._launcher.spec(lease.slot, Recycling("always"), Role.EXPERIMENT)
            own_file = (str(lease.units[0].payload.item.path),)
            return whole._replace(only_files=files if in_forks else own_file, forks_for_each_test=in_forks)

        def emit(event: object) -> None:
            nonlocal in_forks
            if isinstance(event, ev.AttemptEnded):
                attempts.append(event.attempt)
            elif isinstance(event, ev.WorkerExited):
                in_forks = False  # it has found that it cannot fork, or a fork has died
            elif isinstance(event, ev.Tick) or (
                isinstance(event, StopRequest) and event.kind is StopKind.INTERRUPT
            ):
                self._events.emit(event)

        began = time.monotonic()
        executor = LocalExecutor(self.pool, Policy(spec, self._entry, fresh_retries=True))
        pool = dataclasses.replace(self._plan.pool, longest_lease=1)
        self._control(executor, pool, emit).run(self._new_units(tests))
        Claims(self.pool.scratch.folder).restore()
        if attempts:
            self._events.emit(ev.FailuresConfirmed(len(attempts), time.monotonic() - began))
        return attempts

    def run_again(self, tests: list[Test]) -> list[Attempt]:
        attempts: list[Attempt] = []

        def emit(event: object) -> None:
            if isinstance(event, ev.AttemptEnded):
                if event.final:
                    attempts.append(event.attempt)
            elif not isinstance(event, ev.TestSettled):
                self._events.emit(event)

        policy = Policy(
            lambda _: self._launcher.spec(0, Recycling("never")),
            lambda test: test.index << channel.INDEX_SHIFT,
            fresh_retries=True,
        )
        units = [Unit(test, rank, group=test.group) for rank, test in enumerate(tests)]
        Controller(LocalExecutor(self.pool, policy), Pool(1), emit, self._stopping.must_stop).run(units)
        return attempts

    def explain(
        self, failures: Sequence[Sequence[Attempt]], attempts: Sequence[Attempt]
    ) -> Iterator[tuple[Test, Finding]]:
        from outlast._pytest.engine.diagnosis import Diagnosis

        budget = self._suite.settings.diagnose_budget
        diagnosis = Diagnosis(self.pool, self._launcher, self._stopping.interrupts, attempts, budget)
        for done, own in enumerate(failures):
            yield own[0].test, diagnosis.explain(own, len(failures) - done)

    def close(self) -> None:
        self._devices.close()
