"""Turning attempts into results: one for each test, and the errors that belong to none."""

import pytest

from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.main.results.replay import Replayer
from outlast._scheduler.model import Outcome


class Results:
    def __init__(self, session: pytest.Session, events: ev.Events, replayer: Replayer) -> None:
        self.failed_at_first: dict[Test, list[Attempt]] = {}
        self.interrupted: list[Test] = []
        self.reported = self.reused = 0
        self._session, self._emit = session, events.emit
        self._replayer = replayer
        self._open: dict[Test, list[Attempt]] = {}
        events.on(ev.AttemptEnded, self._add)
        events.on(ev.AttemptRestored, self._add)
        events.on(ev.TestSettled, self._settle)
        events.on(ev.ErrorOutsideTests, self._add_error)

    @property
    def flaky(self) -> dict[Test, list[Attempt]]:
        return {test: attempts for test, attempts in self.failed_at_first.items() if not attempts[-1].failed}

    def _add(self, event: ev.AttemptEnded | ev.AttemptRestored) -> None:
        attempt = event.attempt
        self._open.setdefault(attempt.test, []).append(attempt)
        if attempt.outcome is Outcome.CANCELLED and not attempt.called_exit:
            self.interrupted.append(attempt.test)

    def _settle(self, event: ev.TestSettled) -> None:
        attempts = self._open.pop(event.test)
        first = attempts[0]
        if first.outcome is Outcome.PASSED:
            self.reused += first.reused
            self._replayer.replay(first)
            first.reports, first.details = [], None
        elif first.failed:
            self._settle_failure(event.test, attempts)
        elif not first.called_exit:
            self._emit(ev.TestInterrupted(event.test))
            return
        elif first.result:
            self._replayer.replay(first)  # `pytest.exit` in a teardown leaves the test its result
        else:
            return
        self.reported += 1

    def _settle_failure(self, test: Test, attempts: list[Attempt]) -> None:
        *earlier, last = self.failed_at_first[test] = [each for each in attempts if each.result]
        self._replayer.replay(last)
        failures = [(self._replayer.first_failure(each), each.reason or "failed") for each in earlier]
        self._emit(ev.FailureReplayed(test, not last.failed, failures))
        if last.failed:
            return
        for attempt in earlier:
            # The retry never set those fixtures up, so its pass does not clear their teardown.
            others = attempt.details and attempt.details.others_teardown
            if others and (report := self._replayer.failed_teardown(attempt)):
                self._emit(
                    ev.ErrorOutsideTests(f"wider fixtures, after {test.item.name}", report.longreprtext)
                )

    def _add_error(self, error: ev.ErrorOutsideTests) -> None:
        """Count an error, but not through the hooks: `--lf` would remember for ever a test that does not exist."""
        self._session.testsfailed += 1
        if terminal := self._session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.stats.setdefault("error", []).append(error.report)
