"""Not believing a failure that followed another in the same worker.

Where each new worker must collect again, one goes on after a failure. That failure may have poisoned it, so its later
failures are held back. Each is tried in a new worker that collects only its file, which is cheap. If it fails in the
same place there, it stands. The rest get their results from ordinary new workers.

Cheaper still is a fork of one such worker for each test. It lacks the suite's threads, and so could fail just as a test
does whose thread was poisoned. So it serves only where those threads had never run by the time of the failure.
"""

from collections.abc import Callable, Sequence
from typing import Any

from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Test
from outlast._scheduler.model import Outcome
from outlast._system.quantities import some_of

Emit = Callable[[object], None]


class SecondOpinions:
    """Passes the controller's events on to the run, but holds back each failure that followed another."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._first_failure: dict[int, Test] = {}  # by worker
        self._held: dict[Test, Attempt] = {}

    def emit(self, event: object) -> None:
        if isinstance(event, ev.AttemptEnded) and event.attempt.failed:
            attempt = event.attempt
            earlier = self._first_failure.setdefault(attempt.worker, attempt.test)
            if earlier is not attempt.test and may_follow_a_failure(attempt.test):
                self._held[attempt.test] = attempt
                self._emit(ev.FailureHeld(attempt, "to be confirmed in a new worker"))
                return
        if not (isinstance(event, ev.TestSettled) and event.test in self._held):
            self._emit(event)

    def settle(
        self,
        try_alone: Callable[[Sequence[Test], bool], list[Attempt]],
        run: Callable[[Sequence[Test], Emit], None],
    ) -> None:
        """Give the held tests their results. If the run is stopping, nothing runs, and they count as not run."""
        failed = [attempt for attempt in self._held.values() if attempt.outcome is Outcome.FAILED]
        forkable = {each.test: None for each in failed if each.details and each.details.needs_no_thread}
        others = [each.test for each in failed if each.test not in forkable]
        for second in [*try_alone(list(forkable), True), *try_alone(others, False)]:
            first = self._held[second.test]
            if second.outcome is Outcome.FAILED and _places(second) == _places(first):
                del self._held[second.test]
                self._emit(ev.AttemptEnded(first, final=True))
                self._emit(ev.TestSettled(first.test))
        cleared: list[Attempt] = []

        def emit(event: object) -> None:
            if isinstance(event, ev.AttemptEnded) and event.attempt.outcome is Outcome.PASSED:
                cleared.append(self._held[event.attempt.test])
            self._emit(event)

        run(list(self._held), emit)
        for worker, culprit in self._first_failure.items():
            if victims := [each.test.item.nodeid for each in cleared if each.worker == worker]:
                self._emit(
                    ev.Notice(
                        f"{some_of(victims)} failed after {culprit.item.nodeid}, and not in a new worker"
                    )
                )


def failure_is_final(test: Test) -> bool:
    """Whether the test's first failure fails the run."""
    return not (test.retries or test.quarantined)


def may_follow_a_failure(test: Test) -> bool:
    """Whether a worker may go on after this test's failure, and run it after another's.

    The run has then failed for good, so a second chance cannot make it pass.
    """
    return failure_is_final(test) and test.group is None


def _places(attempt: Attempt) -> list[object]:
    """Each failure's phase, line and kind of error. The rest of a message may hold times or random numbers."""
    places: list[object] = []
    for report in attempt.full_reports:
        if report["outcome"] == "failed":
            cause: Any = report["longrepr"]
            if isinstance(cause, dict) and (crash := cause.get("reprcrash")):
                cause = (crash["path"], crash["lineno"], crash["message"].split(maxsplit=1)[:1])
            places.append((report["when"], str(cause)))
    return places
