"""Finding out by experiment why a test failed. Experiments never enter the results."""

import time
from collections.abc import Callable, Sequence

from outlast._pytest.engine.events import AttemptEnded, Events
from outlast._pytest.engine.interrupts import Interrupts
from outlast._pytest.engine.model import Attempt, Finding, Test
from outlast._pytest.engine.schedule.controller import Controller
from outlast._pytest.engine.schedule.executor import Stop
from outlast._pytest.engine.workers.executor import LocalExecutor, Policy
from outlast._pytest.engine.workers.launcher import Launcher
from outlast._pytest.engine.workers.pool import WorkerPool
from outlast._pytest.ipc.channel import INDEX_SHIFT
from outlast._pytest.ipc.messages import Recycling, Role, StopRequest, WorkerSpec
from outlast._scheduler.model import Lease, Outcome, Pool, Unit


class _OutOfTime(Exception):
    pass


class Diagnosis:
    def __init__(
        self,
        pool: WorkerPool,
        launcher: Launcher,
        interrupts: Interrupts,
        attempts: Sequence[Attempt],
        budget: float,
    ) -> None:
        """`attempts` are all of the run's."""
        self._pool, self._launcher, self._interrupts, self._attempts = pool, launcher, interrupts, attempts
        self._end = time.monotonic() + budget

    def explain(self, own: Sequence[Attempt], still_to_explain: int) -> Finding:
        """Find out why a test failed, given its attempts. One hard case may use twice its share of the time left."""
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
        failed: list[bool] = []
        requests: list[StopRequest] = []
        widths = [tests[0].ranks or 1 for tests in sequences]

        def note(event: AttemptEnded) -> None:
            if event.attempt.test is victim and event.attempt.outcome is not Outcome.CANCELLED:
                failed.append(event.attempt.failed)

        def spec(lease: Lease[Test]) -> WorkerSpec:
            delay = max(-head_start if lease.units[0].group else head_start, 0)
            other_slot = 0 if lease.units[0].group else widths[0]
            start_after = (other_slot, delay) if len(sequences) == 2 else None
            return self._launcher.spec(lease.slot, Recycling("never"), Role.EXPERIMENT)._replace(
                start_after=start_after
            )

        def must_stop() -> Stop:
            if len(self._interrupts.received) > 1:
                return Stop.KILL
            return Stop.INTERRUPT if requests or self._is_overdue() else Stop.NONE

        if not must_stop():
            events = Events()
            events.on(AttemptEnded, note)
            events.on(StopRequest, requests.append)
            sides = [(side, test) for side, tests in enumerate(sequences) for test in tests]
            units = [
                Unit(test, rank, group=side, processes=test.ranks) for rank, (side, test) in enumerate(sides)
            ]
            self._pool.announce_failures(0)
            self._pool.end_leaked_processes()
            executor = LocalExecutor(self._pool, Policy(spec, lambda test: test.index << INDEX_SHIFT, True))
            Controller(executor, Pool(sum(widths)), events.emit, must_stop).run(units)
        if not failed and self._is_overdue():
            raise _OutOfTime
        return any(failed)

    def _is_overdue(self) -> bool:
        return time.monotonic() > self._deadline or bool(self._interrupts.received)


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
