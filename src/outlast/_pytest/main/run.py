"""One supervised run, from the end of collection to the closing section: the wiring of its parts."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pytest

from outlast._pytest.common import heap
from outlast._pytest.common.added_tests import AddedTests
from outlast._pytest.compat import junit, xdist
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.compat.xdist_nodes import Nodes
from outlast._pytest.ipc.channel import FAILURE_ENDS_WORKER, FRESH, GROUP_GOES_ON, INDEX_SHIFT
from outlast._pytest.ipc.messages import Recycling, WorkerSpec
from outlast._pytest.main import events as ev
from outlast._pytest.main.collect import markers, shared_fixtures
from outlast._pytest.main.collect.collection import Collection
from outlast._pytest.main.history.recorder import Recorder
from outlast._pytest.main.history.resume import Resumed, Resumer
from outlast._pytest.main.interrupts import Interrupts
from outlast._pytest.main.model import Attempt, Test
from outlast._pytest.main.results.console import Console
from outlast._pytest.main.results.junit import JUnit
from outlast._pytest.main.results.plugins import WorkerNews
from outlast._pytest.main.results.progress import Progress
from outlast._pytest.main.results.replay import Replayer
from outlast._pytest.main.results.results import Results
from outlast._pytest.main.results.summary import Summary
from outlast._pytest.main.schedule import ordering, plan
from outlast._pytest.main.schedule.controller import Controller
from outlast._pytest.main.schedule.groups import GroupSkips
from outlast._pytest.main.schedule.memory import MemoryPressure
from outlast._pytest.main.settings import Settings
from outlast._pytest.main.stopping import StopReasons
from outlast._pytest.main.workers.devices import LocalDevices
from outlast._pytest.main.workers.executor import LocalExecutor, Policy
from outlast._pytest.main.workers.launcher import Launcher
from outlast._pytest.main.workers.memory_watch import MemoryWatch
from outlast._pytest.main.workers.pool import WorkerPool
from outlast._pytest.main.workers.startup import worker_pool
from outlast._scheduler.model import Lease, Pool, Unit


class Run:
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        collection: Collection,
        adapters: Sequence[Adapter],
        console: Console,
    ) -> None:
        self._session, self._config, self._settings = session, session.config, settings
        self._collection, self._adapters, self._console = collection, adapters, console
        self._tests = markers.read_tests(session.items, settings, adapters)
        self._events = events = ev.Events()
        self._interrupts = Interrupts()
        self._stop_reasons = StopReasons(session, events, self._interrupts, settings.limits.deadline)
        self._nodes = Nodes(session)
        self._results = Results(session, events, Replayer(self._config, events, adapters, self._nodes))
        self._summary = Summary(events)
        console.subscribe(events)
        if junit.is_written(self._config):
            JUnit(junit.Writer(self._config), events)
        self._attempts: list[Attempt] = []  # kept only for a diagnosis
        if settings.diagnose:
            events.on(ev.AttemptEnded, lambda event: self._attempts.append(event.attempt))
            events.on(ev.AttemptRestored, lambda event: self._attempts.append(event.attempt))

    def go(self) -> None:
        with contextlib.closing(LocalDevices(self._settings.devices, self._events.emit)) as devices:
            devices.find()
            self._settings = dataclasses.replace(self._settings, devices=devices.dealt)
            self._go(devices)

    def _go(self, devices: LocalDevices) -> None:
        session, settings, events = self._session, self._settings, self._events
        shared_fixtures.check_names(session)
        recorder = self._recorder()
        resumed = recorder.resume() if settings.resume else Resumed("")
        tests = [test for test in self._tests if test not in resumed.finished]
        jobs = 1 if settings.stepwise else plan.count_workers(settings, len(tests), devices.found)
        may_reorder = bool(recorder.known) and not ordering.is_chosen(
            self._config, self._collection.items, session.items
        )
        the_plan = plan.make_plan(tests, settings, jobs, recorder.known, may_reorder, devices.found)
        xdist.count_workers(self._config, jobs)
        self._nodes.set_up(jobs)
        added = AddedTests(session)
        launcher = Launcher(session, settings, self._nodes, jobs, resumed.workers)
        if resumed.notice:
            events.emit(ev.Notice(resumed.notice))
        if jobs > 1 and (terminal := self._console.terminal):
            terminal.showfspath = False  # results from several files come mixed
        if settings.notice_after:
            Progress(events, settings.notice_after, tests)

        whole = False
        items = [test.item for test in tests]
        with (
            self._interrupts,
            contextlib.ExitStack() as after_the_pool,
            worker_pool(
                session,
                settings,
                self._collection,
                items,
                jobs,
                launcher,
                self._adapters,
                self._interrupts,
                events,
            ) as pool,
        ):
            recorder.begin(jobs, len(self._tests), session.testsfailed)
            after_the_pool.callback(lambda: recorder.close(whole))
            events.on(ev.TestSettled, lambda _: pool.announce_failures(session.testsfailed))
            news = WorkerNews(events, self._nodes, self._adapters, pool.scratch)
            events.on(ev.Tick, lambda _: heap.freeze())  # reports pile up here, and are never garbage
            self._restore(resumed, the_plan)
            devices.start_sampling(pool.scratch, jobs)
            self._run_tests(the_plan, resumed, pool, launcher, MemoryWatch(devices, the_plan.vram_limit))
            devices.pass_on_notices()
            if error := added.take():
                events.emit(ev.ErrorOutsideTests("session.items", error))
            if settings.diagnose and self._results.failed_at_first and not self._stop_reasons.requested:
                recorder.write()
                self._diagnose(pool, launcher)
            whole = not self._stop_reasons.cut_short
        self._summarise(
            partial=bool(resumed.finished) or news.lost_a_worker, jobs=jobs, forked=not launcher.spawns
        )
        self._stop_reasons.conclude()

    def record_failed_collection(self) -> None:
        """Or else a report would show the run before this one, which may have passed, as the latest."""
        recorder = self._recorder()
        recorder.begin(0, len(self._tests), self._session.testsfailed)
        recorder.close(whole=True)

    def _recorder(self) -> Recorder:
        def folder() -> Path | None:
            cache = getattr(self._config, "cache", None)
            return self._settings.state or (cache.mkdir("outlast") if cache else None)

        wrapped = bool(self._settings.runner_prefix)
        return Recorder(
            folder, Resumer(self._session, self._tests, self._collection.began, wrapped), self._events
        )

    def _restore(self, resumed: Resumed, the_plan: plan.Plan) -> None:
        for test, attempts in (resumed.finished | resumed.awaiting_retry).items():
            for attempt in attempts:
                self._events.emit(ev.AttemptRestored(attempt))
            if test in resumed.finished:
                self._events.emit(ev.TestSettled(test))
        for unit in the_plan.units if resumed.awaiting_retry else ():
            unit.failures = len(resumed.awaiting_retry.get(unit.payload, ()))

    def _run_tests(
        self, the_plan: plan.Plan, resumed: Resumed, pool: WorkerPool, launcher: Launcher, watch: MemoryWatch
    ) -> None:
        settings, skips = self._settings, None
        if not settings.recycle_given and any(test.group is not None for test in self._tests):
            earlier = resumed.finished | resumed.awaiting_retry
            skips = GroupSkips(self._events, [attempts[0] for attempts in earlier.values()])
        retry_at_once = bool(self._config.option.maxfail) or settings.stepwise

        def spec(lease: Lease[Test]) -> WorkerSpec:
            when = "failure" if lease.quiet and settings.recycle == "never" else settings.recycle
            return launcher.spec(lease.slot, Recycling(when, settings.batch_size, the_plan.max_rss))

        def entry(test: Test) -> int:
            # Where a failure decides what happens next, its worker must not run ahead of the decision.
            decisive = settings.stepwise or (retry_at_once and test.retries > 0)
            return (
                test.index << INDEX_SHIFT
                | FRESH * test.fresh
                | GROUP_GOES_ON * test.group_goes_on
                | FAILURE_ENDS_WORKER * decisive
            )

        Controller(
            LocalExecutor(pool, Policy(spec, entry, fresh_retries=settings.diagnose), watch),
            the_plan.pool,
            (skips or self._events).emit,
            self._stop_reasons.must_stop,
            MemoryPressure(self._events).is_short if the_plan.pool.slots > 1 else bool,
            retry_at_once,
            settings.limits.retries_in_all,
        ).run(the_plan.units)
        if skips:
            skips.settle(self._tests, lambda tests: self._run_again(tests, pool, launcher))

    def _run_again(self, tests: list[Test], pool: WorkerPool, launcher: Launcher) -> list[Attempt]:
        """In one new worker, with their attempts kept from the results."""
        attempts: list[Attempt] = []

        def emit(event: object) -> None:
            if isinstance(event, ev.AttemptEnded):
                attempts.extend([event.attempt] * event.final)
            elif not isinstance(event, ev.TestSettled):
                self._events.emit(event)

        policy = Policy(
            lambda _: launcher.spec(0, Recycling("never")), lambda test: test.index << INDEX_SHIFT, True
        )
        units = [Unit(test, rank, group=test.group) for rank, test in enumerate(tests)]
        Controller(LocalExecutor(pool, policy), Pool(1), emit, self._stop_reasons.must_stop).run(units)
        return attempts

    def _diagnose(self, pool: WorkerPool, launcher: Launcher) -> None:
        from outlast._pytest.main.diagnose import reproduce
        from outlast._pytest.main.diagnose.experiments import Diagnosis

        failed, flaky = self._results.failed_at_first, self._results.flaky
        self._events.emit(ev.Notice(f"diagnosing {len(failed)} failure{'s' * (len(failed) > 1)}"))
        diagnosis = Diagnosis(
            pool, launcher, self._interrupts, self._attempts, self._settings.diagnose_budget
        )
        # Those that need experiments come last, and share the time among themselves.
        for done, test in enumerate(sorted(failed, key=flaky.__contains__)):
            finding = diagnosis.explain(failed[test], len(failed) - done)
            culprit = finding.culprits[-1].item.nodeid if finding.culprits else None
            lines = reproduce.describe(self._config, self._settings, self._adapters, test, finding)
            self._events.emit(ev.Diagnosed(test, finding.cause, culprit, list(lines)))

    def _summarise(self, partial: bool, jobs: int, forked: bool) -> None:
        results = self._results
        not_run = (
            len(self._tests) - results.reported - len(set(results.interrupted) - set(results.failed_at_first))
        )
        whole = not (not_run or results.interrupted or partial)
        remarks = [remark for adapter in self._adapters if (remark := adapter.finish(whole))]
        if results.flaky and forked and jobs > 1 and (names := self._collection.shared_names.found):
            suspects = ", ".join(f"{call} at {place}" for place, call in list(names.items())[:5])
            remarks.append(
                f"suspect: all workers share the result of {suspects}; --outlast-start preload gives each its own"
            )
        stopped = bool(self._interrupts.received) or self._stop_reasons.requested
        self._summary.write(self._console, results, not_run, stopped, remarks)
        if self._settings.fail_on_flaky and results.flaky:
            self._session.testsfailed += 1
            self._console.close_with("--outlast-fail-on-flaky fails this run", red=True)
