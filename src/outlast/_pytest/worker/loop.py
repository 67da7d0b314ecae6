"""A worker: takes orders one at a time, runs each test through pytest's own protocol, and says why it leaves.

pytest wants to know the next test before this one starts, to know what to tear down. A worker decides only
once the test's own fixtures are down, so no test is ever promised to a worker that is busy with a slow one.
"""

import contextlib
import ctypes
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import pytest

from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import internals
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.fork_server.server import flush_streams
from outlast._pytest.ipc import channel as berth
from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.channel import (
    ATTEMPT,
    FAILURES,
    HALTED,
    INDEX,
    PHASE,
    PID,
    SINCE,
    Phase,
    Scratch,
    WorkerEnd,
)
from outlast._pytest.ipc.messages import Parting
from outlast._pytest.worker import isolation as isolate
from outlast._pytest.worker.forwarder import Forwarder
from outlast._pytest.worker.memory import Gauge


class Worker:
    def __init__(
        self,
        session: pytest.Session,
        items: Sequence[pytest.Item | None],
        renamed: Mapping[int, str],
        scratch: Scratch,
        adapters: Sequence[Adapter],
        randomness: Randomness,
    ) -> None:
        """Does what all workers have in common; in the template, that is once for all of them.

        A spawned worker has no item for a test that it did not collect, and some that go by another id.
        """
        self._session, self._config = session, session.config
        self._items, self._renamed = items, renamed
        self._scratch, self._adapters, self._randomness = scratch, adapters, randomness
        self._forwarder = Forwarder(self._config)
        self._config.pluginmanager.register(self._forwarder, "outlast-forwarder")
        self._tear_down_to = internals.intercept_teardown(session, self._tear_down)
        self._cleanups = internals.own_cleanups(self._config)
        self._clock = time.monotonic  # our own reference, which freezegun and mocks do not reach
        self._item: pytest.Item | None = None
        self._provisional: pytest.Item | None = None
        self._order = 0
        self._next: int | None = None
        self._parting: Parting | None = None
        self._count = 0
        self._interrupted = self._teardown_raised = False
        self._errors: list[str] = []

    def run(self, brief: wire.Brief) -> NoReturn:
        # Only a fresh interpreter's C exit handlers, such as gcov's, are all its own.
        leave: Callable[[int], NoReturn] = ctypes.PyDLL(None).exit if brief.command else os._exit
        self._brief = brief
        self._berth = WorkerEnd(self._scratch, brief.slot)
        self._row = self._berth.row
        self._forwarder.connect(self._berth, brief.max_output)
        isolate.own_files(self._config, self._scratch, brief)
        self._randomness.enter_worker()
        signal.signal(berth.INTERRUPT, self._on_interrupt)
        self._row[SINCE], self._row[PHASE], self._row[PID] = self._clock(), Phase.BETWEEN, os.getpid()

        with self._halting_the_run():
            for adapter in self._adapters:
                adapter.worker_started(self._scratch, brief)
            self._config.hook.pytest_outlast_worker_start(config=self._config, slot=brief.slot)
            self._gauge = Gauge()
            if brief.meet:
                self._meet(*brief.meet)
            # Without asking: the first orders may still be on their way, and asking would end their lease.
            self._heed(self._berth.wait_and_take())
            while self._parting is None:
                self._run_test()

        self._forwarder.leave_if_forked()
        self._interrupted = True
        self._row[SINCE], self._row[PHASE] = self._clock(), Phase.BETWEEN
        self._clean_up()
        notes = {adapter.name: adapter.worker_finishing() for adapter in self._adapters}
        flush_streams()
        self._berth.send(wire.Leaving(str(self._parting or Parting.FINISHED), self._errors, notes))
        leave(0)

    def _run_test(self) -> None:
        assert self._next is not None
        self._order, self._next = self._next, None
        index = self._order >> berth.INDEX_SHIFT
        row, session, forwarder = self._row, self._session, self._forwarder
        if row[HALTED]:
            self._parting = Parting.FINISHED
            return
        started = self._clock()
        row[SINCE], row[PHASE], row[INDEX] = started, Phase.SETUP, index
        item = self._item = self._items[index]
        if item is None:
            self._berth.send(([], True, started, 0.0, 0, 0, {"uncollected": True}))
            self._take_order()
            return
        self._count += 1
        self._teardown_raised = False
        session.testsfailed = max(session.testsfailed, int(row[FAILURES]))
        self._provisional = self._items[index + 1] if index + 1 < len(self._items) else None
        item.execution_count = int(row[ATTEMPT])  # type: ignore[attr-defined]  # as pytest-rerunfailures sets it
        forwarder.begin(item, self._renamed.get(index))

        self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._provisional)

        # A failure may have come after the choice, or a plugin's own protocol may never have asked for one.
        self._parting = self._parting or self._outcome_parting()
        self._choose_next()
        if self._parting:
            self._finish_teardown(item)
        self._item = None
        seconds = self._clock() - started - forwarder.waited
        for adapter in self._adapters:
            if (note := adapter.test_finished()) is not None:
                forwarder.notes[adapter.name] = note
        reports, peaks = forwarder.take_reports(), self._gauge.peaks(seconds)
        done = (reports, forwarder.failed, started, seconds, *peaks, forwarder.take_notes())
        self._berth.send(done, urgent=forwarder.failed)
        row[PHASE] = Phase.BETWEEN
        internals.forget_output(item)
        if session.shouldstop:
            self._berth.send(wire.Halt("stop", str(session.shouldstop)), urgent=True)
        elif session.shouldfail and not 0 < (self._config.option.maxfail or 0) <= session.testsfailed:
            # As for --maxfail, only the main process knows which failures are final.
            self._berth.send(wire.Halt("fail", str(session.shouldfail)), urgent=True)

    # Choosing the next test

    def _tear_down(self, following: pytest.Item | None) -> None:
        __tracebackhide__ = True
        if self._item is None or following is not self._provisional:
            self._tear_down_to(following)  # somebody has a reason of their own
            return
        errors = []
        for stage in (self._item.parent, None):
            try:
                self._tear_down_to(stage or self._choose_next())
            except (KeyboardInterrupt, pytest.exit.Exception):
                raise
            except BaseException as error:
                errors.append(error)
                self._teardown_raised = True  # which its report may yet call a skip
        if len(errors) > 1:
            raise BaseExceptionGroup("errors during test teardown", errors[::-1])
        if errors:
            raise errors[0]

    def _choose_next(self) -> pytest.Item | None:
        if self._parting is None and self._next is None:
            self._forwarder.leave_if_forked()
            self._parting = self._outcome_parting() or self._limit_parting()
            if self._parting is None:
                self._take_order()
        return None if self._parting or self._next is None else self._items[self._next >> berth.INDEX_SHIFT]

    def _outcome_parting(self) -> Parting | None:
        strict = self._brief.recycle != "never" or self._order & berth.FAILURE_ENDS_WORKER
        if (self._forwarder.failed or self._teardown_raised) and strict:
            return Parting.FAILURE
        return Parting.FINISHED if self._session.shouldfail or self._session.shouldstop else None

    def _limit_parting(self) -> Parting | None:
        brief, growth = self._brief, self._gauge.growth()
        if brief.recycle == "always":
            return Parting.ALWAYS
        if self._order & berth.FRESH:
            return Parting.FRESH
        if brief.batch_size and self._count >= brief.batch_size:
            return Parting.BATCH
        return Parting.MEMORY if brief.max_rss and growth > brief.max_rss else None

    def _take_order(self) -> None:
        order = self._berth.take()
        if order is None:
            row, asked = self._row, self._clock()
            phase, row[PHASE] = row[PHASE], Phase.WAITING
            self._berth.send(wire.Dry(), urgent=True)
            order = self._berth.wait_and_take()
            waited = self._clock() - asked
            self._forwarder.waited += waited
            row[SINCE] += waited
            row[PHASE] = phase
        self._heed(order)

    def _heed(self, order: int) -> None:
        if order == berth.QUIT:
            self._parting = Parting.FINISHED
        elif order & berth.FRESH and self._count:
            self._parting = Parting.FRESH
        else:
            self._next = order

    def _meet(self, slot: int, delay: float) -> None:
        other = self._scratch.row(slot)
        while not other[PID] and not other[HALTED] and not self._row[HALTED]:
            time.sleep(0.001)
        time.sleep(delay)

    # Leaving

    def _finish_teardown(self, item: pytest.Item) -> None:
        with internals.captured(item, "teardown"):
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
    def _halting_the_run(self) -> Iterator[None]:
        try:
            yield
            return
        except pytest.exit.Exception as error:
            halt = wire.Halt("exit", error.msg, None if error.returncode is None else int(error.returncode))
        except KeyboardInterrupt as error:
            halt = wire.Halt("interrupt", str(error))
        except pytest.Session.Failed as error:
            halt = wire.Halt("fail", str(error))
        except pytest.UsageError as error:
            halt = wire.Halt("usage", str(error))
        except BaseException:
            halt = wire.Halt("internal", traceback.format_exc())
        self._interrupted = True
        self._forwarder.leave_if_forked()
        self._forwarder.flush()
        self._berth.send(halt, urgent=True)

    def _clean_up(self) -> None:
        config: Any = self._config
        for step in (
            lambda: self._tear_down_to(None),
            lambda: config.hook.pytest_outlast_worker_finish(config=config, slot=self._brief.slot),
            lambda: internals.raise_late_errors(config),
            self._cleanups.close,
            isolate.run_exit_handlers,
        ):
            try:
                step()
            except KeyboardInterrupt:
                pass
            except BaseException:
                self._errors.append(traceback.format_exc())
