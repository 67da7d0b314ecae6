"""Finding out by experiment why a test failed. Runs in the main process; experiments never enter the results."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from outlast._pytest.ipc import channel as berth
from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.messages import Parting
from outlast._pytest.main.attempt import Attempt
from outlast._pytest.main.interrupts import Interrupts
from outlast._pytest.main.schedule.controller import Controller
from outlast._pytest.main.schedule.plan import Test
from outlast._pytest.main.workers.launcher import Hiring
from outlast._pytest.main.workers.pool import Crew
from outlast._pytest.main.workers.proxy import Handle
from outlast._scheduler.model import Lease, Outcome, Pool, Unit


class Finding(NamedTuple):
    cause: str
    culprits: Sequence[Test] = ()
    remark: str = ""
    head_start: float = 0.0  # that a rival needs; below zero if the victim does


class _OutOfTime(Exception):
    pass


class Diagnosis:
    def __init__(
        self, crew: Crew, hiring: Hiring, interrupts: Interrupts, attempts: Sequence[Attempt], budget: float
    ) -> None:
        """`attempts` are all of the run's."""
        self._crew, self._hiring, self._interrupts, self._attempts = crew, hiring, interrupts, attempts
        self._end = time.monotonic() + budget

    def explain(self, own: Sequence[Attempt], still_to_explain: int) -> Finding:
        """One hard case may use twice its share of the time left, and no more."""
        now = time.monotonic()
        self._deadline = min(self._end, now + 2 * (self._end - now) / still_to_explain)
        first, victim = own[0], own[0].test
        try:
            alone = [retry.failed for retry in own[1:]] or [self._fails(victim, [victim])]
            if all(alone):
                return Finding("broken")
            if not any(alone) and (finding := self._pollution(first) or self._contention(first)):
                # A test that fails by chance would blame whatever happened to be near.
                if not self._fails(victim, [victim]):
                    return finding
                alone.append(True)
            return Finding("unexplained", remark="alone, it passes only sometimes" if any(alone) else "")
        except _OutOfTime:
            why = "the run was stopped" if self._interrupts.received else "outlast_diagnose_budget ran out"
            return Finding("unexplained", remark=why)

    def _pollution(self, failure: Attempt) -> Finding | None:
        victim = failure.test
        earlier = [
            each.test
            for each in self._attempts
            if each.worker == failure.worker and each.place < failure.place
        ]
        place = {test: number for number, test in enumerate(earlier)}

        def fails_after(tests: list[Test]) -> bool:
            return self._fails(victim, [*sorted(tests, key=place.__getitem__), victim])

        if not earlier or not fails_after(earlier):
            return None
        culprits = sorted(narrow(earlier, fails_after), key=place.__getitem__)
        return Finding("polluted", culprits) if fails_after(culprits) else None

    def _contention(self, failure: Attempt) -> Finding | None:
        def overlap(other: Attempt) -> float:
            end = min(other.started + other.seconds, failure.started + failure.seconds)
            return end - max(other.started, failure.started)

        rivals = [each for each in self._attempts if each.worker != failure.worker and overlap(each) > 0]
        for rival in sorted(rivals, key=overlap, reverse=True):
            gap = failure.started - rival.started
            # Together, which makes the simplest command; with the victim surely second; and as in the run.
            for head_start in dict.fromkeys([0.0, round(min(rival.seconds / 3, 1), 2), round(gap, 2)]):
                sides = ([failure.test], [rival.test])
                if all(self._fails(failure.test, *sides, head_start=head_start) for _ in range(2)):
                    return Finding("contended", [rival.test], head_start=head_start)
        return None

    def _fails(self, victim: Test, *sequences: list[Test], head_start: float = 0.0) -> bool:
        """Run each sequence in a fresh worker, side by side."""
        delays = [max(head_start, 0), max(-head_start, 0)] if len(sequences) == 2 else None
        experiment = _Experiment(self._crew, self._hiring, self._interrupts, victim, delays, self._deadline)
        units = [Unit(test, 0, group=side) for side, tests in enumerate(sequences) for test in tests]
        for rank, unit in enumerate(units):
            unit.rank = rank
        if not experiment.stopping:
            self._crew.end_strays()
            Controller(
                self._crew, experiment, Pool(len(sequences)), retry_at_once=False, fresh_retries=True
            ).run(units)
        if experiment.victim_failed is None and experiment.overdue:
            raise _OutOfTime
        return bool(experiment.victim_failed)


def narrow(
    suspects: list[Test], fails_after: Callable[[list[Test]], bool], kept: Sequence[Test] = ()
) -> list[Test]:
    """The few `suspects` that still bring the failure about, given that all of them do, with `kept`."""
    if len(suspects) == 1:
        return suspects
    first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    for half in (first, second):
        if fails_after([*kept, *half]):
            return narrow(half, fails_after, kept)
    needed = narrow(first, fails_after, [*kept, *second])
    return needed + narrow(second, fails_after, [*kept, *needed])


class _Experiment:
    strained = False

    def __init__(
        self,
        crew: Crew,
        hiring: Hiring,
        interrupts: Interrupts,
        victim: Test,
        delays: list[float] | None,
        deadline: float,
    ) -> None:
        self.victim_failed: bool | None = None
        self._crew, self._hiring, self._interrupts = crew, hiring, interrupts
        self._victim, self._delays, self._deadline = victim, delays, deadline
        self._halted = False
        crew.interrupted = False
        crew.announce_failures(0)

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._deadline or bool(self._interrupts.received)

    @property
    def stopping(self) -> bool:
        return self._halted or self.overdue

    def brief(self, lease: Lease[Test]) -> wire.Brief:
        side = lease.units[0].group
        meet = (1 - lease.slot, self._delays[side]) if self._delays and isinstance(side, int) else None
        return self._hiring.brief(lease.slot, "never", meet=meet)

    def order(self, test: Test) -> int:
        return test.index << berth.INDEX_SHIFT

    def attempted(self, attempt: Attempt, unit: Unit[Test]) -> Outcome:
        if attempt.test is self._victim and attempt.outcome is not Outcome.CANCELLED:
            self.victim_failed = attempt.failed
        return attempt.outcome

    def halted(self, halt: wire.Halt) -> None:
        self._halted = True

    def between_rounds(self) -> None:
        if self.stopping and (not self._crew.interrupted or len(self._interrupts.received) > 1):
            self._crew.interrupt(at_once=self._crew.interrupted)

    def starting(self, lease: Lease[Test]) -> None:
        pass

    def settled(self, test: Test) -> None:
        pass

    def gone(self, worker: Handle, parting: Parting) -> None:
        pass
