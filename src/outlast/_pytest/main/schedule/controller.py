"""The main loop: the scheduler's commands go to an executor, and what that reports goes back to the scheduler."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from outlast._pytest.main.events import AttemptEnded, TestSettled, Tick
from outlast._pytest.main.model import Attempt, Test
from outlast._pytest.main.schedule.executor import Executor, Stop
from outlast._scheduler import model
from outlast._scheduler.model import Outcome, Pool, Unit
from outlast._scheduler.scheduler import Scheduler, Stalled
from outlast._system import debug_log

if TYPE_CHECKING:
    from outlast._scheduler.dealer import Dealer

_FOR_THE_SCHEDULER = (model.Returned, model.Released, model.Withdrawn, model.Joined, model.Left)


class Controller:
    def __init__(
        self,
        executor: Executor,
        pool: "Pool | Dealer[Test]",
        emit: Callable[[object], None],
        must_stop: Callable[[], Stop],
        memory_is_short: Callable[[], bool] = bool,
        retry_at_once: bool = False,
        retries_in_all: float = math.inf,
    ) -> None:
        """`pool` is this machine's slots, or a dealer that has other machines' and its own rules for retries."""
        self._executor, self._emit = executor, emit
        self._must_stop, self._memory_is_short = must_stop, memory_is_short
        self._scheduler: Scheduler[Test] | Dealer[Test]
        if isinstance(pool, Pool):
            log = debug_log.logger("scheduler")
            self._scheduler = Scheduler(
                {"": pool},
                retry_at_once=retry_at_once,
                retries_in_all=retries_in_all,
                log=log.debug if log else None,
            )
        else:
            self._scheduler = pool
        self._units: dict[Test, Unit[Test]] = {}
        self._stop = Stop.NONE
        self._strained = False

    def run(self, units: Sequence[Unit[Test]]) -> None:
        self._check_stop()
        self._check_memory()
        self._add(units)
        tick = Tick(self._executor.running)
        while self._executor.busy:
            for event in self._executor.poll():
                if isinstance(event, Attempt):
                    self._finish(event)
                elif isinstance(event, _FOR_THE_SCHEDULER):
                    self._tell(event)
                elif isinstance(event, model.Added):
                    self._add(event.units)
                else:
                    self._emit(event)
                self._check_stop()
            self._emit(tick)
            self._check_stop()
            self._check_memory()
        if not self._scheduler.done:
            raise Stalled("tests are without a result, yet no worker is left to run them")

    def _add(self, units: Sequence[Unit[Test]]) -> None:
        self._units.update((unit.payload, unit) for unit in units)
        self._tell(model.Added(units))

    def _finish(self, attempt: Attempt) -> None:
        unit, outcome = self._units[attempt.test], attempt.outcome
        attempt.number = unit.failures + 1
        if outcome is Outcome.PASSED and unit.failures and attempt.skipped:
            outcome = Outcome.FAILED
        retryable = attempt.details is None or attempt.details.retryable
        commands = self._scheduler.handle(model.Finished(unit, outcome, retryable))
        final = outcome is Outcome.PASSED or not (
            outcome is Outcome.CANCELLED or any(isinstance(command, model.Requeued) for command in commands)
        )
        self._emit(AttemptEnded(attempt, final))
        self._carry_out(commands)

    def _check_stop(self) -> None:
        if (how := self._must_stop()) > self._stop:
            self._stop = how
            self._executor.stop(how)
            self._tell(model.Stopped())

    def _check_memory(self) -> None:
        if self._memory_is_short() != self._strained:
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
