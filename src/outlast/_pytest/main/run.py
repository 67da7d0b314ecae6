"""One supervised run, from the end of collection to the closing section: the wiring of its parts."""

import contextlib
import functools
import shlex
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import pytest

from outlast._ledger.history import STEADY
from outlast._pytest.common import heap
from outlast._pytest.common.added_tests import AddedTests
from outlast._pytest.compat import importing_outlast, interpreter, junit, terminal
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.collect import markers, shared_fixtures
from outlast._pytest.engine.interrupts import Interrupts
from outlast._pytest.engine.machine import ThisMachine
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.schedule import ordering
from outlast._pytest.engine.schedule.groups import GroupSkips
from outlast._pytest.engine.stopping import StopReasons
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.ipc.scratch import PHASE, Phase, Scratch
from outlast._pytest.main import reproduce
from outlast._pytest.main.history.recorder import Recorder, ledger_folder
from outlast._pytest.main.history.resume import Resumed, Resumer
from outlast._pytest.main.history.stamps import Stamps
from outlast._pytest.main.interface import Machines, NoMachine
from outlast._pytest.main.plain.tape import CutShort
from outlast._pytest.main.plain.witness import Witness
from outlast._pytest.main.results.console import Console
from outlast._pytest.main.results.estimate import Estimate
from outlast._pytest.main.results.junit import JUnit
from outlast._pytest.main.results.live import LiveDisplay
from outlast._pytest.main.results.plugins import WorkerNews
from outlast._pytest.main.results.progress import Progress
from outlast._pytest.main.results.replay import Replayer
from outlast._pytest.main.results.results import Results
from outlast._pytest.main.results.summary import Summary
from outlast._pytest.options import ON_EXIT
from outlast._scheduler.model import Outcome, Unit
from outlast._system.machine import usable_cpus
from outlast._system.processes import describe_exit
from outlast._system.quantities import counted, some_of

if TYPE_CHECKING:
    from outlast._pytest.main.history.reuse import Reuse
    from outlast._pytest.main.machines.launch import Launched


class Run:
    def __init__(self, suite: CollectedSuite, console: Console) -> None:
        self._suite = suite
        session, settings, collection, adapters, nodes = suite
        self._session, self._config, self._settings = session, session.config, settings
        self._collection, self._adapters, self._console = collection, adapters, console
        self._tests = markers.read_tests(session.items, settings, adapters)
        self._events = events = ev.Events()
        self._interrupts = Interrupts()
        self._stop_reasons = StopReasons(session, events, self._interrupts, settings.limits.deadline)
        self._nodes = nodes
        self._replayer = Replayer(self._config, events, adapters, self._nodes)
        self._results = Results(session, events, self._replayer)
        self._summary = Summary(events, several_machines=bool(settings.machines))
        console.subscribe(events)
        if junit.is_written(self._config):
            JUnit(junit.Writer(self._config), events)
        self._attempts: list[Attempt] = []  # kept only for a diagnosis
        if settings.diagnose:
            events.on(ev.AttemptEnded, lambda event: self._attempts.append(event.attempt))
            events.on(ev.AttemptRestored, lambda event: self._attempts.append(event.attempt))

    def go_plainly(self, scratch: Scratch) -> None:
        """Prepare for pytest's own loop, which runs the tests in this process once this has returned."""
        if test := next(
            (test for test in self._tests if test.retries or test.fresh or test.memory_limit), None
        ):
            scratch.row(0)[PHASE] = Phase.HANDING_OVER
            pytest.exit(f"{test.item.nodeid} needs a worker, so the session starts again with workers")
        events = ev.Events()  # pytest's hooks hear of the results first-hand
        for kind in (ev.TestInterrupted, ev.Notice):
            events.on(kind, self._events.emit)
        recorder = self._recorder(events)
        recorder.begin(1, len(self._tests), self._session.testsfailed, self._collection.errors)
        events.emit(ev.Notice("1 process, as in a plain run", routine=True))
        Witness(self._session, self._tests, self._settings, scratch, events).begin(recorder, self._console)

    def go(self, launched: "Launched | None", cut_short: CutShort | None) -> None:
        """Run the tests. `launched` are the agents on other machines, and `cut_short` a plain run to take over from."""
        machines: Machines
        reuse = self._reuse() if self._collection.witness else None
        # Other machines choose for themselves.
        reused = reuse.select() if reuse and not launched else {}
        if launched:
            from outlast._pytest.main.machines.remote import RemoteMachines

            offer = reuse.offer() if reuse else None
            machines = RemoteMachines(
                self._suite, self._tests, launched, self._events, self._stop_reasons, offer
            )
        elif len(reused) == len(self._tests) and not self._settings.resume:
            machines = NoMachine()
        else:
            machines = ThisMachine(self._suite, self._events, self._stop_reasons)
        with contextlib.closing(machines):
            self._go(machines, cut_short, reuse, reused)

    def _reuse(self) -> "Reuse":
        with importing_outlast(self._config):
            from outlast._pytest.main.history.reuse import Reuse

        return Reuse(self._suite, self._tests, self._events)

    def unaffected(self) -> set[pytest.Item]:
        """The tests whose results --outlast-affected would reuse."""
        with contextlib.closing(self._reuse()) as reuse:
            return {test.item for test in reuse.select()}

    def _go(
        self,
        machines: Machines,
        cut_short: CutShort | None,
        reuse: "Reuse | None",
        reused: Mapping[Test, Attempt],
    ) -> None:
        session, settings, events = self._session, self._settings, self._events
        shared_fixtures.check_names(session)
        recorder = self._recorder(self._events)
        resumed = recorder.resume() if settings.resume else Resumed("")
        taken_over = self._take_over(cut_short) if cut_short else []
        restored = resumed.finished | resumed.awaiting_retry
        reused = {test: attempt for test, attempt in reused.items() if test not in restored}
        done = {*resumed.finished, *reused, *(attempt.test for attempt in taken_over)}
        tests = [test for test in self._tests if test not in done]
        may_reorder = bool(recorder.known) and not ordering.is_chosen(
            self._config, self._collection.items, session.items
        )
        units = machines.plan(tests, recorder.known, may_reorder)
        added = AddedTests(session)
        if resumed.notice:
            events.emit(ev.Notice(resumed.notice))
        if machines.jobs > 1 and (reporter := self._console.terminal):
            reporter.showfspath = False  # results from several files come mixed
        if interpreter.is_profiled():
            events.emit(ev.Notice("the profiler sees no test, since those run in workers; add --no-outlast"))
        estimate = Estimate(events, tests, recorder.known, machines.jobs)

        if reuse:
            reuse.record()
        whole = False
        with (
            self._interrupts,
            contextlib.ExitStack() as after_the_workers,
            machines.started(1 if cut_short else resumed.workers) as scratch,
        ):
            recorder.begin(machines.jobs, len(self._tests), session.testsfailed, self._collection.errors)
            after_the_workers.callback(lambda: recorder.close(whole))
            events.on(ev.TestSettled, lambda _: machines.announce_failures(session.testsfailed))
            news = WorkerNews(events, self._nodes, self._adapters, scratch)
            events.on(ev.Tick, lambda _: heap.freeze())  # reports pile up here, and are never garbage
            self._restore(resumed, units)
            self._report(taken_over)
            if reused:
                with terminal.dots_held_back(self._config, more_follow=bool(tests)):
                    self._report(reused.values())
            with self._showing_progress(estimate):
                self._run_tests(machines, units, resumed)
            if error := added.take():
                events.emit(ev.ErrorOutsideTests("session.items", error))
            if settings.diagnose and self._results.failed_at_first and not self._stop_reasons.requested:
                recorder.write()
                self._diagnose(machines)
            whole = not self._stop_reasons.cut_short
        if reuse:
            reuse.save()
        for test, streak in recorder.streaks.items():
            if streak >= STEADY:
                self._console.close_with(
                    f"STEADY {test} - passed its last {streak} runs, so it can leave the quarantine"
                )
        self._summarise(
            partial=bool(done or self._results.reused) or news.lost_a_worker,
            jobs=machines.jobs,
            forked=machines.forks,
        )
        self._stop_reasons.conclude()

    def _report(self, attempts: Iterable[Attempt]) -> None:
        """Report final attempts that none of this run's workers has made."""
        for attempt in attempts:
            self._events.emit(ev.AttemptEnded(attempt, final=attempt.outcome is not Outcome.CANCELLED))
            self._events.emit(ev.TestSettled(attempt.test))

    def _showing_progress(self, estimate: Estimate) -> contextlib.AbstractContextManager[None]:
        reporter, stream = self._console.terminal, terminal.stream_for_live_display(self._config)
        if reporter and stream:
            return LiveDisplay(reporter, stream, estimate, self._replayer.reports_of).shown(self._events)
        if self._settings.notice_after:
            Progress(self._events, self._settings.notice_after, estimate)
        return contextlib.nullcontext()

    def _take_over(self, cut_short: CutShort) -> list[Attempt]:
        self._interrupts.received += map(signal.Signals, cut_short.signals)
        attempts, missing = cut_short.attempts(
            {test.key: test for test in self._tests}, self._settings.max_output
        )
        if missing:
            text = (
                f"it ended with {describe_exit(cut_short.code)}, and {some_of(missing)} cannot be found again"
            )
            self._events.emit(ev.ErrorOutsideTests("the first process", text))
        return attempts

    def record_failed_collection(self) -> None:
        """Record a run with no test, or else a report would show the one before, which may have passed, as the
        latest.
        """
        recorder = self._recorder(self._events)
        recorder.begin(0, len(self._tests), self._session.testsfailed, self._collection.errors)
        recorder.close(whole=True)

    def _recorder(self, events: ev.Events) -> Recorder:
        folder = functools.partial(ledger_folder, self._config, self._settings.state)
        wrapped = bool(self._settings.runner_prefix)
        stamps = Stamps(self._config, self._tests, self._collection.began, is_thorough=self._settings.resume)
        resumer = Resumer(self._session, self._tests, stamps, wrapped)
        rerun = shlex.join(reproduce.rerun(self._config, self._adapters))
        by_id = any("::" in argument for argument in self._config.args)
        picked = bool(by_id or self._settings.only or self._config.getoption("lf", False))
        recorder = Recorder(folder, resumer, events, rerun, self._replayer.reports_of, picked)
        self._config.stash[ON_EXIT] = recorder.record_exit
        return recorder

    def _restore(self, resumed: Resumed, units: Sequence[Unit[Test]]) -> None:
        for test, attempts in (resumed.finished | resumed.awaiting_retry).items():
            for attempt in attempts:
                self._events.emit(ev.AttemptRestored(attempt))
            if test in resumed.finished:
                self._events.emit(ev.TestSettled(test))
        for unit in units:
            if attempts := resumed.awaiting_retry.get(unit.payload, []):
                unit.failures = len(attempts)
                unit.pool = (attempts[-1].machine or "") if self._settings.machines else ""

    def _run_tests(self, machines: Machines, units: Sequence[Unit[Test]], resumed: Resumed) -> None:
        skips = None
        if not self._settings.recycle_given and any(test.group is not None for test in self._tests):
            earlier = resumed.finished | resumed.awaiting_retry
            skips = GroupSkips(self._events, [attempts[0] for attempts in earlier.values()])
        machines.run(units, (skips or self._events).emit)
        if skips:
            skips.settle(self._tests, machines.run_again)

    def _diagnose(self, machines: Machines) -> None:
        failed, flaky = self._results.failed_at_first, self._results.flaky
        self._events.emit(ev.Notice(f"diagnosing {counted(len(failed), 'failure')}"))
        # Those that need experiments come last, and share the time among themselves.
        failures = [failed[test] for test in sorted(failed, key=flaky.__contains__)]
        for test, finding in machines.explain(failures, self._attempts):
            culprit = finding.culprits[-1].item.nodeid if finding.culprits else None
            command = reproduce.reproduction(self._config, self._adapters, test, finding)
            self._events.emit(
                ev.Diagnosed(test, finding.cause, culprit, reproduce.describe(test, finding), command)
            )

    def _summarise(self, partial: bool, jobs: int, forked: bool) -> None:
        results = self._results
        not_run = (
            len(self._tests) - results.reported - len(set(results.interrupted) - set(results.failed_at_first))
        )
        whole = not (not_run or results.interrupted or partial)
        remarks = [remark for adapter in self._adapters if (remark := adapter.finish(whole))]
        if results.flaky and forked and jobs > 1 and (names := self._collection.temporary_names.found):
            suspects = ", ".join(f"{call} at {place}" for place, call in list(names.items())[:5])
            remarks.append(
                f"suspect: all workers share the result of {suspects}; --outlast-start preload gives each its own"
            )
        is_ours_to_choose = self._settings.threads is None and not self._settings.machines
        if is_ours_to_choose and (advice := self._summary.costs.advice_on_threads(jobs, usable_cpus())):
            remarks.append(advice)
        stopped = bool(self._interrupts.received) or self._stop_reasons.requested
        if self._collection.witness:
            ran = results.reported - results.reused
            self._events.emit(ev.ReuseCounted(ran, results.reused))
        self._summary.write(self._console, results, not_run, stopped, remarks)
        if self._settings.fail_on_flaky and any(not test.quarantined for test in results.flaky):
            self._session.testsfailed += 1
            self._console.close_with("--outlast-fail-on-flaky fails this run", red=True)
