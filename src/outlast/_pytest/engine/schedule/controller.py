"""The main loop: the scheduler's commands go to an executor, and what that reports goes back to the scheduler."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from outlast._pytest.engine.events import AttemptEnded, Events, Notice, TestSettled, Tick
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.schedule.executor import Executor, Stop
from outlast._scheduler import model
from outlast._scheduler.model import Outcome, Pool, Unit
from outlast._scheduler.scheduler import Scheduler, Stalled
from outlast._system import debug_log, machine
from outlast._system.quantities import format_size

C = TypeVar("C")
_LOOK_EVERY = 0.25  # seconds
_MOST_KEPT_FREE = 1 << 30


def finish_attempt(
    attempt: Attempt,
    unit: Unit[Test],
    handle: Callable[[model.Finished[Test]], list[C]],
    emit: Callable[[object], None],
) -> list[C]:
    """Tells a scheduler or a dealer that an attempt has ended, and the run whether it was the test's last.

    Returns the commands that follow from it.
    """
    attempt.number, outcome = unit.failures + 1, attempt.outcome
    if outcome is Outcome.PASSED and unit.failures and attempt.skipped:
        outcome = Outcome.FAILED  # a retry that skips does not clear the failure
    retryable = attempt.details is None or attempt.details.retryable
    commands = handle(model.Finished(unit, outcome, retryable))
    final = outcome is Outcome.PASSED or not (
        outcome is Outcome.CANCELLED or any(isinstance(command, model.Requeued) for command in commands)
    )
    emit(AttemptEnded(attempt, final))
    return commands


class MemoryPressure:
    """Notices that the machine is short of memory."""

    def __init__(self, events: Events) -> None:
        self._emit = events.emit
        self._short = self._announced = False
        self._next_look = 0.0

    def is_short(self) -> bool:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_EVERY
            total, available = machine.memory()
            self._short = available < min(total // 20, _MOST_KEPT_FREE) * (1.5 if self._short else 1)
            if self._short and not self._announced:
                self._announced = True
                free = format_size(available)
                self._emit(Notice(f"only {free} of memory is free; one test at a time until there is more"))
        return self._short


class Controller:
    def __init__(
        self,
        executor: Executor,
        pool: Pool,
        emit: Callable[[object], None],
        must_stop: Callable[[], Stop],
        memory_is_short: Callable[[], bool] | None = None,
        retry_at_once: bool = False,
        retries_in_all: float = math.inf,
    ) -> None:
        self._executor, self._emit = executor, emit
        self._must_stop, self._memory_is_short = must_stop, memory_is_short
        self._scheduler: Scheduler[Test] = Scheduler(
            {"": pool},
            retry_at_once=retry_at_once,
            retries_in_all=retries_in_all,
            log=debug_log.logger("scheduler"),
        )
        self._units: dict[Test, Unit[Test]] = {}
        self._stop = Stop.NONE
        self._strained = False

    def run(
        self, units: Sequence[Unit[Test]], more: Callable[[], Sequence[Unit[Test]]] | None = None
    ) -> None:
        """Run the units, and those that `more` returns, which is asked after every round."""
        self._check_stop()
        self._check_memory()
        self._add(units)
        tick = Tick(self._executor.running)
        while self._executor.busy:
            for event in self._executor.poll():
                if isinstance(event, Attempt):
                    unit = self._units.pop(event.test) if more else self._units[event.test]
                    self._carry_out(finish_attempt(event, unit, self._scheduler.handle, self._emit))
                elif isinstance(event, (model.Returned, model.Released, model.Withdrawn)):
                    self._tell(event)
                elif isinstance(event, model.Added):
                    self._add(event.units)
                else:
                    self._emit(event)
                self._check_stop()
            self._emit(tick)
            self._check_stop()
            self._check_memory()
            if more and not self._stop and (added := more()):
                self._add(added)
        if not self._scheduler.done:
            raise Stalled("tests are without a result, yet no worker is left to run them")

    def _add(self, units: Sequence[Unit[Test]]) -> None:
        self._units.update((unit.payload, unit) for unit in units)
        self._tell(model.Added(units))

    def _check_stop(self) -> None:
        if (how := self._must_stop()) > self._stop:
            self._stop = how
            self._executor.stop(how)
            self._tell(model.Stopped())

    def _check_memory(self) -> None:
        if self._memory_is_short and self._memory_is_short() != self._strained:
            self._strained = not self._strained
            self._tell(model.Strained(self._strained))

    def _tell(self, event: model.Event[Test]) -> None:
        self._carry_out(self._scheduler.handle(event))

    def _carry_out(self, commands: list[model.Command[Test]]) -> None:
        for command in commands:
            if isinstance(command, model.Settled):
                self._emit(TestSettled(command.unit.payload))
            elif isinstance(command, model.Start):
                self._executor.start(command.lease)
            elif isinstance(command, model.Recall):
                self._executor.recall(command.lease, command.everything)
