"""One supervised run, from the end of collection to the closing section: the wiring of its parts."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import pytest

from outlast._pytest.common import heap
from outlast._pytest.compat import junit
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.channel import FAILURE_ENDS_WORKER, FRESH, INDEX_SHIFT, Scratch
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
from outlast._pytest.main.results.progress import Progress
from outlast._pytest.main.results.results import Results
from outlast._pytest.main.results.summary import Summary
from outlast._pytest.main.schedule import ordering, plan
from outlast._pytest.main.schedule.controller import Controller
from outlast._pytest.main.schedule.memory import MemoryPressure
from outlast._pytest.main.settings import Settings
from outlast._pytest.main.stopping import StopReasons
from outlast._pytest.main.workers.executor import LocalExecutor, Policy
from outlast._pytest.main.workers.launcher import Launcher
from outlast._pytest.main.workers.pool import WorkerPool
from outlast._pytest.main.workers.startup import worker_pool
from outlast._scheduler.model import Lease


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
        self._results = Results(session, events, adapters)
        self._summary = Summary(events)
        console.subscribe(events)
        if junit.is_written(self._config):
            JUnit(junit.Writer(self._config), events)
        self._attempts: list[Attempt] = []  # kept only for a diagnosis
        if settings.diagnose:
            events.on(ev.AttemptEnded, lambda event: self._attempts.append(event.attempt))
            events.on(ev.AttemptRestored, lambda event: self._attempts.append(event.attempt))
        self._lost_a_worker = False

    def go(self) -> None:
        session, settings, events = self._session, self._settings, self._events
        shared_fixtures.check_names(session)
        recorder = self._recorder()
        resumed = recorder.resume() if settings.resume else Resumed("")
        tests = [test for test in self._tests if test not in resumed.finished]
        jobs = 1 if settings.stepwise else plan.count_workers(settings, len(tests))
        may_reorder = bool(recorder.known) and not ordering.is_chosen(
            self._config, self._collection.items, session.items
        )
        the_plan = plan.make_plan(tests, settings, jobs, recorder.known, may_reorder)
        launcher = Launcher(session, settings, jobs, resumed.workers)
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
            events.on(ev.WorkerExited, lambda event: self._tell_adapters(event, pool.scratch))
            events.on(ev.Tick, lambda _: heap.freeze())  # reports pile up here, and are never garbage
            self._restore(resumed, the_plan)
            self._run_tests(the_plan, pool, launcher)
            if settings.diagnose and self._results.failed_at_first and not self._stop_reasons.requested:
                recorder.write()
                self._diagnose(pool, launcher)
            whole = not self._stop_reasons.cut_short
        self._summarise(resumed=bool(resumed.finished))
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

    def _run_tests(self, the_plan: plan.Plan, pool: WorkerPool, launcher: Launcher) -> None:
        settings = self._settings
        retry_at_once = bool(self._config.option.maxfail) or settings.stepwise

        def spec(lease: Lease[Test]) -> WorkerSpec:
            when = "failure" if lease.quiet and settings.recycle == "never" else settings.recycle
            return launcher.spec(lease.slot, Recycling(when, settings.batch_size, the_plan.max_rss))

        def entry(test: Test) -> int:
            # Where a failure decides what happens next, its worker must not run ahead of the decision.
            decisive = settings.stepwise or (retry_at_once and test.retries > 0)
            return test.index << INDEX_SHIFT | FRESH * test.fresh | FAILURE_ENDS_WORKER * decisive

        Controller(
            LocalExecutor(pool, Policy(spec, entry, fresh_retries=settings.diagnose)),
            the_plan.pool,
            self._events,
            self._stop_reasons.must_stop,
            MemoryPressure(self._events).is_short if the_plan.pool.slots > 1 else bool,
            retry_at_once,
            settings.limits.retries_in_all,
        ).run(the_plan.units)

    def _tell_adapters(self, event: ev.WorkerExited, scratch: Scratch) -> None:
        self._lost_a_worker |= event.plugin_data is None
        for adapter in self._adapters:
            adapter.receive_worker(scratch, event.slot, (event.plugin_data or {}).get(adapter.name))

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

    def _summarise(self, resumed: bool) -> None:
        results = self._results
        not_run = (
            len(self._tests) - results.reported - len(set(results.interrupted) - set(results.failed_at_first))
        )
        whole = not (not_run or results.interrupted or resumed or self._lost_a_worker)
        remarks = [remark for adapter in self._adapters if (remark := adapter.finish(whole))]
        stopped = bool(self._interrupts.received) or self._stop_reasons.requested
        self._summary.write(self._console, results, not_run, stopped, remarks)
        if self._settings.fail_on_flaky and results.flaky:
            self._session.testsfailed += 1
            self._console.close_with("--outlast-fail-on-flaky fails this run", red=True)
