"""What an attempt's outcome means for its unit: the ladder, retries and the breaker."""

from collections.abc import Hashable
from typing import Any

from outlast._scheduler.model import Again, Breaker, Outcome, Unit, Verdict


def count_attempt(unit: Unit[Any], outcome: Outcome, retryable: bool, last: bool) -> Verdict | Again:
    """Count the attempt against `unit`, and say what follows."""
    if outcome is Outcome.PASSED:
        return Verdict.PASSED
    if outcome is Outcome.CANCELLED:
        return Verdict.FAILED if unit.failures else Verdict.DEFERRED
    if outcome is Outcome.TIMEOUT and unit.rung < unit.rungs:
        unit.rung += 1
        return Verdict.DEFERRED if last else Again.NEXT_RUNG
    unit.failures += 1
    if unit.failures > unit.retries or last or not retryable:
        return Verdict.FAILED
    unit.rung = 1
    return Again.RETRY


class Breakers:
    def __init__(self) -> None:
        self._streaks: dict[Hashable, set[Hashable]] = {}
        self._tripped: set[Hashable] = set()

    def holds(self, unit: Unit[Any]) -> bool:
        """Whether a tripped breaker holds the unit back. One that is on its way down a ladder is left to finish."""
        return unit.breaker is not None and unit.rung == 1 and unit.breaker.key in self._tripped

    def passed(self, breaker: Breaker) -> None:
        if breaker.completes:
            self._streaks.pop(breaker.key, None)

    def failed(self, breaker: Breaker) -> bool:
        """Counts a failure, and returns whether it trips the breaker."""
        streak = self._streaks.setdefault(breaker.key, set())
        streak.add(breaker.member)
        if len(streak) < breaker.after or breaker.key in self._tripped:
            return False
        self._tripped.add(breaker.key)
        return True
