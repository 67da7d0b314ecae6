"""The plugin of a plain run. pytest's own loop runs the tests, and this keeps the tape and the ledger."""

import os
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Test
from outlast._pytest.engine.settings import Settings
from outlast._pytest.ipc import orphans
from outlast._pytest.ipc.scratch import INDEX, LIMIT, PHASE, SINCE, STOPPED, Phase, Scratch
from outlast._pytest.main.history.recorder import Recorder
from outlast._pytest.main.plain.tape import Tape, reader_of
from outlast._pytest.main.results.console import Console
from outlast._pytest.worker import isolation
from outlast._pytest.worker.debugging import Debugging
from outlast._pytest.worker.forwarder import Forwarder
from outlast._pytest.worker.memory import MemoryMeter
from outlast._system.unpatched import real


class Witness:
    def __init__(
        self,
        session: pytest.Session,
        tests: Sequence[Test],
        settings: Settings,
        scratch: Scratch,
        events: ev.Events,
    ) -> None:
        config = self._config = session.config
        self._session, self._events, self._deadline = session, events, settings.limits.deadline
        self._tests = {test.item: test for test in tests}
        self._tape = Tape(scratch)
        self._row, self._reader = self._tape.row, reader_of(self._tape, settings.max_output)
        self._forwarder, self._debugging = Forwarder(config), Debugging()
        self._forwarder.connect(self._tape, settings.max_output)
        self._debugging.connect(self._row, scratch.folder)
        self._memory = MemoryMeter(self._row)
        self._in_flight: Test | None = None
        self._whole = True
        isolation.own_files(config, scratch, 0, settings.max_output)
        environment = pytest.MonkeyPatch()
        environment.setenv(orphans.MARK, str(scratch.folder))
        config.add_cleanup(environment.undo)

    def begin(self, recorder: Recorder, console: Console) -> None:
        self._recorder, self._console = recorder, console
        for plugin in (self._forwarder, self._debugging, self):
            self._config.pluginmanager.register(plugin)
        self._config.hook.pytest_outlast_worker_start(config=self._config, slot=0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if not (test := self._tests.get(item)):  # it has come into `session.items` during the run
            self._row[PHASE] = Phase.FINISHING
            return (yield)
        row, forwarder, started = self._row, self._forwarder, real.monotonic()
        self._tape.name_test(test.key)
        self._reader.queue.append(test)
        self._in_flight = test
        row[SINCE], row[PHASE], row[INDEX] = started, Phase.SETUP, test.index
        row[LIMIT] = 0 if test.func_only else test.timeout
        forwarder.begin(item, None)
        self._debugging.begin_test()

        result = yield

        row[LIMIT], self._in_flight = 0, None
        seconds = real.monotonic() - started
        self._memory.has_outgrown(None)
        self._tape.send(forwarder.finish(started, seconds, self._memory.peaks(seconds), vram=None))
        row[PHASE] = Phase.BETWEEN
        for attempt in self._reader.receive():
            self._events.emit(ev.AttemptEnded(attempt, final=True))  # type: ignore[arg-type]
        self._events.emit(ev.Tick(list))
        if real.monotonic() > self._deadline:
            self._session.shouldfail = self._session.shouldfail or "session-timeout exceeded"
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        test = self._tests.get(item)
        if not (test and test.func_only):
            return (yield)
        self._row[SINCE], self._row[LIMIT] = real.monotonic(), test.timeout
        try:
            return (yield)
        finally:
            self._row[LIMIT] = 0

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self) -> None:
        if self._row[STOPPED] and self._in_flight:
            os._exit(1)  # the watcher has timed the test out, and no result may say otherwise

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[Any]) -> None:
        test, self._in_flight = self._in_flight, None
        self._row[STOPPED], self._row[LIMIT] = 1, 0
        self._whole = isinstance(excinfo.value, pytest.Session.Interrupted)
        if test and not isinstance(excinfo.value, pytest.exit.Exception):
            self._events.emit(ev.TestInterrupted(test))
            self._console.close_with(f"INTERRUPTED {test.item.nodeid}", red=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._row[PHASE], self._row[LIMIT] = Phase.FINISHING, 0
        self._recorder.close(self._whole and exitstatus != pytest.ExitCode.INTERNAL_ERROR)
        self._config.hook.pytest_outlast_worker_finish(config=self._config, slot=0)
