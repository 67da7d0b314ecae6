"""Not taking a test's word that it must skip, where its group has lost state that the test may depend on.

pytest-dependency skips a test unless an earlier one has passed in the same process. If that one then passes its
retry, or ran in another worker, nothing would fail the run, though the skipped test might have. So such skips are
held back, and the group runs once more in one worker to give them their real results.
"""

from collections.abc import Callable, Hashable, Sequence

from outlast._pytest.engine.events import AttemptEnded, ErrorOutsideTests, Events, Notice, TestSettled
from outlast._pytest.engine.model import Attempt, Test
from outlast._system.grouping import grouped_by

_OWN_REASONS = ("skip", "skipif", "xfail")


class GroupSkips:
    """Passes the controller's events on to the run, but holds back the doubtful skips of a group."""

    def __init__(self, events: Events, restored: Sequence[Attempt]) -> None:
        self._emit = events.emit
        self._worker: dict[Hashable, int | None] = {}  # by group: the one that has its state, if any has
        self._failed: set[Hashable] = set()
        self._held: dict[Test, AttemptEnded] = {}
        for attempt in restored:
            self._worker[attempt.test.group] = None

    def emit(self, event: object) -> None:
        if isinstance(event, AttemptEnded) and event.attempt.test.group is not None:
            self._note(event)
            if event.attempt.test in self._held:
                return
        if not (isinstance(event, TestSettled) and event.test in self._held):
            self._emit(event)

    def _note(self, event: AttemptEnded) -> None:
        attempt, group = event.attempt, event.attempt.test.group
        if event.final and (attempt.failed or (attempt.number > 1 and attempt.skipped)):
            self._failed.add(group)
        elif attempt.failed or self._worker.setdefault(group, attempt.worker) != attempt.worker:
            self._worker[group] = None
            marked = any(attempt.test.item.get_closest_marker(name) for name in _OWN_REASONS)
            if attempt.number == 1 and attempt.skipped and not (attempt.failed or marked):
                self._held[attempt.test] = event

    def settle(self, tests: Sequence[Test], run: Callable[[list[Test]], list[Attempt]]) -> None:
        """Gives the held tests their results. `run` runs tests in one new worker, or none if the run is stopping."""
        for group, skipped in grouped_by(self._held, lambda test: test.group).items():
            again: dict[Test, Attempt] = {}
            # After a failure in the group the run fails anyway, and the skips are as in plain pytest.
            if group not in self._failed:
                self._emit(
                    Notice(
                        f"running the group of {skipped[0]} again, since that test skipped without its state"
                    )
                )
                members = [test for test in tests if test.group == group and test.index <= skipped[-1].index]
                again = {attempt.test: attempt for attempt in run(members)}
                if broken := [
                    test for test, attempt in again.items() if attempt.failed and test not in self._held
                ]:
                    text = f"{skipped[0]} skipped, and when its group ran again to find out why, {broken[0]} failed"
                    self._emit(ErrorOutsideTests(f"the group of {skipped[0].item.name}", text))
            for test in skipped:
                self._emit(AttemptEnded(again[test], True) if test in again else self._held[test])
                self._emit(TestSettled(test))
