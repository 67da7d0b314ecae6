"""The controller's owner for the run proper: where attempts go, and when the run stops. Main process."""

import time
from collections.abc import Sequence

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc import channel as berth
from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.messages import Parting
from outlast._pytest.main.attempt import Attempt
from outlast._pytest.main.history.recorder import Recorder
from outlast._pytest.main.history.resume import Resumed
from outlast._pytest.main.interrupts import Interrupts
from outlast._pytest.main.results.console import Console, Costs, Progress
from outlast._pytest.main.results.results import Results
from outlast._pytest.main.schedule.plan import Plan, Test
from outlast._pytest.main.settings import Settings
from outlast._pytest.main.workers.launcher import Hiring
from outlast._pytest.main.workers.pool import Crew
from outlast._pytest.main.workers.proxy import Handle
from outlast._pytest.worker import isolation as isolate
from outlast._scheduler.model import Lease, Outcome, Unit
from outlast._system import machine
from outlast._system.quantities import format_size

_LOOK_EVERY = 0.25  # seconds
_MOST_MEMORY_KEPT_FREE = 1 << 30


class Supervisor:
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        plan: Plan,
        crew: Crew,
        hiring: Hiring,
        interrupts: Interrupts,
        results: Results,
        recorder: Recorder,
        console: Console,
        adapters: Sequence[Adapter],
    ) -> None:
        self.attempts: list[Attempt] = []  # kept only for a diagnosis
        self.halt: wire.Halt | None = None
        self.costs = Costs()
        self.lost_a_worker = False
        self.strained = False
        self._session, self._settings, self._plan = session, settings, plan
        self._crew, self._hiring, self._interrupts = crew, hiring, interrupts
        self._results, self._recorder, self._console, self._adapters = results, recorder, console, adapters
        expected = sum(unit.cost for unit in plan.units)
        self._progress = Progress(console, settings.notice_after, len(plan.units), expected)
        self._looked = 0.0
        self._signals_heeded = 0
        self._told_of_strain = False
        self.retry_at_once = bool(session.config.option.maxfail) or settings.stepwise
        self._retries_left = settings.limits.retries_in_all
        self._look_at_memory()

    @property
    def stopping(self) -> bool:
        session = self._session
        return bool(session.shouldfail or session.shouldstop or self.halt or self._interrupts.received)

    def take_up(self, resumed: Resumed) -> None:
        for test, attempts in (resumed.finished | resumed.awaiting_retry).items():
            self.attempts += attempts
            for attempt in attempts:
                self._results.add(attempt)
            if test in resumed.finished:
                self.settled(test)
        for unit in self._plan.units:
            unit.failures = len(resumed.awaiting_retry.get(unit.payload, ()))

    def brief(self, lease: Lease[Test]) -> wire.Brief:
        settings = self._settings
        self.costs.hired(lease.slot)
        recycle = "failure" if lease.quiet and settings.recycle == "never" else settings.recycle
        return self._hiring.brief(lease.slot, recycle, settings.batch_size, self._plan.max_rss)

    def order(self, test: Test) -> int:
        # Where a failure decides what happens next, its worker must not run ahead of the decision.
        decisive = self._settings.stepwise or (self.retry_at_once and test.retries > 0)
        return (
            test.index << berth.INDEX_SHIFT | berth.FRESH * test.fresh | berth.FAILURE_ENDS_WORKER * decisive
        )

    def starting(self, lease: Lease[Test]) -> None:
        if lease.quiet:
            unit = lease.units[0]
            self._console.notice(
                f"retry {unit.failures} of {unit.retries}, alone: {unit.payload.item.nodeid}"
            )

    def attempted(self, attempt: Attempt, unit: Unit[Test]) -> Outcome:
        attempt.number = unit.failures + 1
        outcome = attempt.outcome
        if outcome is Outcome.PASSED and unit.failures and attempt.skipped:
            outcome = Outcome.FAILED
        if "final" in attempt.notes or self._retries_left <= 0:
            unit.retries = unit.failures
        if time.monotonic() > self._settings.limits.deadline:
            self._session.shouldfail = self._session.shouldfail or "session-timeout exceeded"
        if outcome is not Outcome.CANCELLED and not unit.failures:
            self._progress.count(unit.cost)
        if self._settings.diagnose:
            self.attempts.append(attempt)
        final = outcome is Outcome.PASSED or (
            outcome is not Outcome.CANCELLED and unit.failures >= unit.retries
        )
        self._retries_left -= not final
        self.costs.attempted(attempt)
        self._recorder.add(attempt, final)
        self._results.add(attempt)
        return outcome

    def settled(self, test: Test) -> None:
        failures = self._session.testsfailed
        self._results.settle(test)
        if self._session.testsfailed != failures:
            self._crew.announce_failures(self._session.testsfailed)

    def halted(self, halt: wire.Halt) -> None:
        self.halt = self.halt or halt
        if halt.kind in ("interrupt", "internal") and not self._crew.interrupted:
            self._crew.interrupt(at_once=False)

    def gone(self, worker: Handle, parting: Parting) -> None:
        slot, leaving = worker.brief.slot, worker.leaving
        self.costs.gone(slot, None if parting is Parting.FINISHED else parting)
        self.lost_a_worker |= leaving is None
        for adapter in self._adapters:
            adapter.receive_worker(
                self._crew.scratch, slot, leaving.notes.get(adapter.name) if leaving else None
            )
        errors = list(leaving.errors) if leaving else []
        if (
            self._settings.runner_prefix
            and leaving
            and worker.exit
            and worker.exit.code
            and not self._crew.interrupted
        ):
            errors.append(f"{self._settings.runner_prefix[0]} ended with {worker.last_words()}")
        if errors:
            self._results.add_error(f"worker {worker.brief.number} (gw{slot})", "\n".join(errors))
            self._recorder.write()

    def between_rounds(self) -> None:
        if len(self._interrupts.received) > self._signals_heeded:
            self._signals_heeded = len(self._interrupts.received)
            self._crew.interrupt(at_once=self._signals_heeded > 1)
        self._console.flush()
        self._recorder.write_if_due()
        if (now := time.monotonic()) - self._looked > _LOOK_EVERY:
            self._looked = now
            self._progress.look(self._crew.workers.values())
            self._look_at_memory()
            isolate.freeze_heap()  # reports pile up here, and are never garbage

    def _look_at_memory(self) -> None:
        if self._plan.pool.slots == 1:
            return
        total, available = machine.memory()
        floor = min(total // 20, _MOST_MEMORY_KEPT_FREE)
        self.strained = available < floor * (1.5 if self.strained else 1)
        if self.strained and not self._told_of_strain:
            self._told_of_strain = True
            self._console.notice(
                f"only {format_size(available)} of memory is free; one test at a time until there is more"
            )
