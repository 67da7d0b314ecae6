"""A worker: runs one test after another through pytest's own protocol, and then ends its session.

pytest wants to know the next test before this one starts, to know what to tear down. A worker decides only
once the test's own fixtures are down, so no test is ever promised to a worker that is busy with a slow one.
"""

import atexit
import contextlib
import gc
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest
from pluggy import HookImpl

from outlast._pytest.common.added_tests import AddedTests
from outlast._pytest.common.forking import OtherThreads, fork
from outlast._pytest.common.output import flush_streams
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import (
    capture,
    hooks,
    internals,
    interpreter,
    junit,
    reporters,
    shortcuts,
    statements,
    warm_up,
)
from outlast._pytest.compat.known_plugins import is_known
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.inputs.file_uses import FILE_USES
from outlast._pytest.inputs.start import OBSERVER
from outlast._pytest.ipc import channel
from outlast._pytest.ipc.claims import TEST
from outlast._pytest.ipc.messages import (
    ExitReason,
    NotCollected,
    StopKind,
    StopRequest,
    WorkerExiting,
    WorkerSpec,
)
from outlast._pytest.ipc.scratch import ATTEMPT, FAILURES, INDEX, PHASE, PID, SINCE, STOPPED, Phase, Scratch
from outlast._pytest.worker import isolation, threads
from outlast._pytest.worker.debugging import Debugging
from outlast._pytest.worker.forwarder import Forwarder
from outlast._pytest.worker.memory import DeviceMeter, MemoryMeter
from outlast._pytest.worker.overwrites import Overwrites
from outlast._pytest.worker.queue import Queue
from outlast._pytest.worker.rank import RankPlugin
from outlast._pytest.worker.session_end import SessionEnd
from outlast._pytest.worker.wide_fixtures import WideFixtures
from outlast._system import processes
from outlast._system.quantities import some_of
from outlast._system.unpatched import real


class Collected(NamedTuple):
    """The tests, by the main process's numbers."""

    items: Sequence[pytest.Item | None]  # None where a spawned worker lacks one
    renamed: Mapping[int, str]  # the main process's ids for those that go by another one here
    errors: str = ""
    extra: Sequence[str] = ()  # the ids of tests that only a spawned worker has


class Worker:
    def __init__(
        self,
        session: pytest.Session,
        collected: Collected,
        scratch: Scratch,
        adapters: Sequence[Adapter],
        randomness: Randomness,
        session_end: SessionEnd,
    ) -> None:
        """Does what all workers have in common; in the fork server, that is once for all of them."""
        self._session, self._config = session, session.config
        self._items, self._renamed, self._collection_errors, extra = collected
        self._added = AddedTests(session)
        self._scratch, self._adapters, self._randomness = scratch, adapters, randomness
        self._forwarder = Forwarder(self._config)
        if getattr(self._config.option, "xmlpath", None):
            junit.StandIn(self._config, lambda: self._forwarder.details)
        self._stretches = None
        if observer := self._config.stash.get(OBSERVER, None):
            from outlast._pytest.worker.stretches import Stretches

            self._stretches = Stretches(observer)
            self._config.pluginmanager.register(self._stretches)
        self._wide_fixtures = WideFixtures(self._items, self._forwarder, self._stretches)
        self._debugging = Debugging()
        for plugin in (self._forwarder, self._wide_fixtures, self._debugging):
            self._config.pluginmanager.register(plugin)
        self._tear_down_to = internals.intercept_teardown(session, self._tear_down)
        shortcuts.take(session)
        statements.share_between_workers(scratch.folder)
        self._cleanups = internals.own_cleanups(self._config)
        self._item: pytest.Item | None = None
        self._provisional: pytest.Item | None = None
        self._interrupted = False
        self._session_end = session_end
        self._adapted: set[HookImpl] = set()
        self._adapt_hooks()
        self._errors: list[str] = []
        if extra:
            self._errors.append(
                f"a spawned worker collected {some_of(extra)}, which the main process did not, so they did not run"
            )

    def run(
        self,
        spec: WorkerSpec,
        overwrites: Overwrites,
        start_plugins: Callable[[], object] | None = None,
        start_seconds: float = 0,
    ) -> NoReturn:
        """Run tests until it is time to exit.

        `start_seconds` is what the worker's own session took to start, if any.
        """
        self._spec, self._overwrites = spec, overwrites
        self._channel = channel.WorkerEnd(self._scratch, spec.slot)
        self._row = self._channel.row
        self._queue = Queue(
            self._session, self._items, self._channel, self._forwarder, spec.recycling, self._stretches
        )
        self._forwarder.connect(self._channel, spec.max_output)
        self._wide_fixtures.connect(self._row, overwrites, spec)
        self._debugging.connect(self._row, self._scratch.folder)
        if spec.rank:
            self._config.pluginmanager.register(RankPlugin(spec.rank, self._forwarder, self._channel))
        processes.allow_tracing_by(spec.main_pid)  # for py-spy, after a timeout
        self._session_end.connect(self._scratch, spec, overwrites)
        isolation.own_files(self._config, self._scratch, spec.slot, spec.max_output)
        if spec.temp:
            internals.move_base_temp(self._config, Path(spec.temp))
        self._randomness.enter_worker()
        signal.signal(channel.INTERRUPT, self._on_interrupt)
        self._row[SINCE], self._row[PHASE], self._row[PID] = real.monotonic(), Phase.BETWEEN, real.getpid()

        self._config.stash[FILE_USES].begin_journal(spec.journal)
        if spec.hears_lookups:
            self._config.stash[FILE_USES].hear_lookups()
        if self._stretches:
            self._stretches.begin(spec, start_seconds)
        with self._stopping_the_run_on_error():
            if spec.threads:
                threads.limit(spec.threads)
            if start_plugins:
                start_plugins()
                self._adapt_hooks()
            for adapter in self._adapters:
                adapter.worker_started(self._scratch, spec)
            self._call_slot_hook(self._config.hook.pytest_outlast_worker_start)
            overwrites.begin_tests()
            self._memory, self._device = MemoryMeter(self._row), DeviceMeter(self._scratch, spec.slot)
            if spec.start_after:
                self._wait_for(*spec.start_after)
            self._queue.begin(self._memory, self._device, start_seconds)
            self._other_threads = OtherThreads() if spec.recycling.may_go_on else None
            if spec.forks_for_each_test:
                warm_up.describe_a_failure(self._config)
            while self._queue.exit_reason is None:
                if spec.forks_for_each_test:
                    self._run_test_in_a_fork()
                else:
                    self._run_test()
        try:
            self._leave()
        except BaseException:  # which must not unwind into pytest, where the session would end for real
            traceback.print_exc()
            flush_streams()
            interpreter.exit_through_c(pytest.ExitCode.INTERNAL_ERROR)

    def _call_slot_hook(self, hook: Callable[..., object]) -> None:
        if not self._spec.is_spare:  # whose slot is none that the suite knows
            hook(config=self._config, slot=self._spec.slot)

    def _leave(self) -> NoReturn:
        self._forwarder.leave_if_forked()
        self._interrupted = True
        self._row[SINCE], self._row[PHASE] = real.monotonic(), Phase.FINISHING
        busy_pool = threads.busy_pool()
        self._clean_up()
        # In the interpreter's own order, but that adapters come late enough to see what threads and handlers do.
        self._row[SINCE], self._row[PHASE] = real.monotonic(), Phase.EXITING
        self._collecting_errors(interpreter.wait_for_threads, self._session_end.call_exit_handlers)
        data = {adapter.name: adapter.worker_finishing() for adapter in self._adapters}
        flush_streams()
        reason, output = (
            self._queue.exit_reason or ExitReason.FINISHED,
            getattr(self._config, "workeroutput", {}),
        )
        trace = self._stretches.finish() if self._stretches else None
        self._channel.send(WorkerExiting(reason, self._errors, data, output, busy_pool, trace))
        self._session_end.exit(self._queue.failed_for_good)

    def _run_test_in_a_fork(self) -> None:
        """For a second opinion. This process stays clean, and what the fork reports is all that is wanted of it."""

        def run_and_exit() -> None:
            atexit.register(os._exit, 0)  # after the test's own handlers, and before those of start-up
            self._forwarder.connect(self._channel, self._spec.max_output)
            self._randomness.enter_worker()
            self._run_test()
            flush_streams()
            interpreter.run_exit_handlers()

        if real.waitpid(fork(run_and_exit), 0)[1]:
            os._exit(1)  # the main process takes it for this worker's death, and so gets no opinion
        self._queue.pop()
        self._queue.take()

    def _run_test(self) -> None:
        row, session, forwarder, queue = self._row, self._session, self._forwarder, self._queue
        index = queue.pop()
        if row[STOPPED]:
            queue.exit_reason = ExitReason.FINISHED
            return
        started = real.monotonic()
        row[SINCE], row[PHASE], row[INDEX] = started, Phase.SETUP, index
        item = self._item = self._items[index]
        if item is None:
            self._channel.send(NotCollected(self._collection_errors))
            if not self._spec.forks_for_each_test:
                queue.take()
            return
        queue.begin_test()
        failures = session.testsfailed = max(session.testsfailed, int(row[FAILURES]))
        self._provisional = self._items[index + 1] if index + 1 < len(self._items) else None
        item.execution_count = int(row[ATTEMPT])  # type: ignore[attr-defined]  # as pytest-rerunfailures sets it
        forwarder.begin(item, self._renamed.get(index))
        self._debugging.begin_test()
        if self._stretches:
            self._stretches.begin_test(index, item)

        self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._provisional)

        queue.choose_again()
        if queue.exit_reason:
            self._finish_teardown(item)
        self._item = None
        if self._stretches:
            self._stretches.end_test()
        self._overwrites.enter(TEST)
        queue.note_outcome(real.monotonic() - started)
        if forwarder.failed and self._other_threads:
            forwarder.details.needs_no_thread = self._other_threads.are_untouched()
        if session.testsfailed > failures + forwarder.counted and not forwarder.failed:
            forwarder.details.errors.append("it raised session.testsfailed, as soft assertions do")
        if added := self._added.take():
            forwarder.details.errors.append(added)
        forwarder.waited += self._device.sample()
        seconds = real.monotonic() - started - forwarder.waited
        for adapter in self._adapters:
            if (data := adapter.test_finished()) is not None:
                forwarder.details.plugin_data[adapter.name] = data
        done = forwarder.finish(started, seconds, self._memory.peaks(seconds), self._device.peak())
        self._channel.send(done, urgent=forwarder.failed)
        row[PHASE] = Phase.BETWEEN
        internals.forget_output(item)
        if session.shouldstop:
            self._channel.send(StopRequest(StopKind.SHOULD_STOP, str(session.shouldstop)), urgent=True)
        elif session.shouldfail and not 0 < (self._config.option.maxfail or 0) <= session.testsfailed:
            # As for --maxfail, only the main process knows which failures are final.
            self._channel.send(StopRequest(StopKind.SHOULD_FAIL, str(session.shouldfail)), urgent=True)

    # Putting off the choice of the next test

    def _adapt_hooks(self) -> None:
        """Silence unknown plugins' hooks for results, and give their teardown hooks the real next test, once each."""

        def real_one(guess: pytest.Item | None) -> pytest.Item | None:
            return self._queue.choose_next() if self._item and guess is self._provisional else guess

        for name in (*reporters.RESULT_HOOKS, "pytest_runtest_teardown"):
            for hook in hooks.implementations(self._config, name):
                if hook in self._adapted or is_known(hook.plugin):
                    continue
                self._adapted.add(hook)
                if name in reporters.RESULT_HOOKS:
                    reporters.silence(self._config, hook)
                elif "nextitem" in hook.argnames:
                    # SQLAlchemy's drops a class's tables if the next test is of another. So that is chosen earlier.
                    hooks.change_argument(hook, "nextitem", real_one)

    def _tear_down(self, following: pytest.Item | None) -> None:
        __tracebackhide__ = True
        if self._item is None or following is not self._provisional:
            self._tear_down_to(following)  # somebody has a reason of their own
            return
        errors = []
        for stage in (self._item.parent, None):
            try:
                self._tear_down_to(stage or self._queue.choose_next())
            except (KeyboardInterrupt, pytest.exit.Exception):
                raise
            except BaseException as error:
                errors.append(error)
                self._queue.teardown_raised = True  # which its report may yet call a skip
        if len(errors) > 1:
            raise BaseExceptionGroup("errors during test teardown", errors[::-1])
        if errors:
            raise errors[0]

    def _wait_for(self, slot: int, delay: float) -> None:
        other = self._scratch.row(slot)
        while not other[PID] and not other[STOPPED] and not self._row[STOPPED]:
            real.sleep(0.001)
        real.sleep(delay)

    # Leaving

    def _finish_teardown(self, item: pytest.Item) -> None:
        with capture.captured(item, "teardown"):
            call = pytest.CallInfo.from_call(
                lambda: self._tear_down_to(None), "teardown", (KeyboardInterrupt, pytest.exit.Exception)
            )
        if call.excinfo:
            self._forwarder.add_teardown_failure(pytest.TestReport.from_item_and_call(item, call))

    def _on_interrupt(self, *_: object) -> None:
        # Once, and never in a teardown: the terminal's Ctrl-C may already have started one.
        if not self._interrupted and self._row[PHASE] in (Phase.SETUP, Phase.CALL):
            self._interrupted = True
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def _stopping_the_run_on_error(self) -> Iterator[None]:
        try:
            yield
            return
        except pytest.exit.Exception as error:
            request = StopRequest(
                StopKind.EXIT, error.msg, None if error.returncode is None else int(error.returncode)
            )
        except KeyboardInterrupt as error:
            request = StopRequest(StopKind.INTERRUPT, str(error))
        except pytest.Session.Failed as error:
            request = StopRequest(StopKind.SHOULD_FAIL, str(error))
        except pytest.UsageError as error:
            request = StopRequest(StopKind.USAGE_ERROR, str(error))
        except BaseException:
            request = StopRequest(StopKind.INTERNAL_ERROR, traceback.format_exc())
        self._interrupted = True
        self._forwarder.leave_if_forked()
        self._forwarder.flush()
        self._channel.send(request, urgent=True)

    def _clean_up(self) -> None:
        failures = self._session.testsfailed
        self._collecting_errors(
            lambda: self._tear_down_to(None),
            lambda: self._call_slot_hook(self._config.hook.pytest_outlast_worker_finish),
        )
        if self._session.testsfailed > failures:
            self._errors.append("a teardown or hook raised session.testsfailed")
        # It costs a pass over the whole heap, which a worker that has failed anyway is spared.
        if internals.garbage_can_fail_the_run() and self._queue.exit_reason is not ExitReason.FAILURE:
            gc.unfreeze()
        failed = (
            self._session.testsfailed > self._row[FAILURES]
            or self._forwarder.failed
            or self._queue.failed_in_group
        )
        # A failure that a retry may yet clear must not keep a hook from judging the rest.
        self._session_end.begin(int(self._queue.failed_for_good))
        self._collecting_errors(
            lambda: self._session_end.call_hooks(failed),
            self._raise_late_errors,
            self._cleanups.close,
            self._session_end.call_cleanups,
        )

    def _raise_late_errors(self) -> None:
        # After a failure they could add nothing that is worth collecting the garbage for.
        if not self._queue.failed_for_good:
            internals.raise_late_errors(self._config)

    def _collecting_errors(self, *steps: Callable[[], object]) -> None:
        for step in steps:
            try:
                step()
            except KeyboardInterrupt:
                pass
            except BaseException:
                self._errors.append(traceback.format_exc())
