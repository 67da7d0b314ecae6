"""Turning attempts into results: one for each test, and the errors that belong to none. Main process."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.main.attempt import Attempt
from outlast._pytest.main.results import junit
from outlast._pytest.main.results.replay import Replayer
from outlast._pytest.main.schedule.plan import Test
from outlast._scheduler.model import Outcome


class Troubled(NamedTuple):
    """A test that failed at first."""

    attempts: list[Attempt]
    testcase: Element | None

    @property
    def flaky(self) -> bool:
        return self.attempts[-1].outcome is Outcome.PASSED


class Results:
    def __init__(self, session: pytest.Session, adapters: Sequence[Adapter]) -> None:
        self.troubled: dict[Test, Troubled] = {}
        self.interrupted: list[Test] = []
        self.reported = 0
        self.errors = session.testsfailed  # that belong to no test: so far, those of collection
        self._session = session
        self._junit = junit.JUnit(session.config)
        self._replayer = Replayer(session.config, self._junit, adapters)
        self._open: dict[Test, list[Attempt]] = {}

    def add(self, attempt: Attempt) -> None:
        self._open.setdefault(attempt.test, []).append(attempt)
        if "suite_properties" in attempt.notes:
            self._junit.add_suite_properties(attempt.notes["suite_properties"])
        if attempt.outcome is Outcome.CANCELLED and "exited" not in attempt.notes:
            self.interrupted.append(attempt.test)

    def settle(self, test: Test) -> None:
        attempts = self._open.pop(test)
        if attempts[0].failed:
            self._settle_troubled(test, attempts)
        elif attempts[0].outcome is Outcome.PASSED:
            self._replayer.replay(attempts[0])
            attempts[0].reports, attempts[0].notes = [], {}
        else:
            self._settle_cancelled(attempts[0])
            return
        self.reported += 1

    def _settle_troubled(self, test: Test, attempts: list[Attempt]) -> None:
        # An interrupted or skipped retry shows nothing, and must not pass for a success.
        attempts = [
            each
            for each in attempts
            if each.failed or not (each.skipped or each.outcome is Outcome.CANCELLED)
        ]
        mark = self._junit.mark()
        self._replayer.replay(attempts[-1])
        troubled = self.troubled[test] = Troubled(attempts, self._junit.testcase_at(mark))
        # The retry never set those fixtures up, so its pass does not clear their teardown.
        for attempt in attempts if troubled.flaky else ():
            if "others_teardown" in attempt.notes and (report := self._replayer.failed_teardown(attempt)):
                self.add_error(f"wider fixtures, after {test.item.name}", report.longreprtext)
        if troubled.testcase is not None:
            tag = "flakyFailure" if troubled.flaky else "rerunFailure"
            for attempt in attempts[:-1]:
                report = self._replayer.first_failure(attempt)
                junit.add_earlier_attempt(troubled.testcase, tag, report, attempt.reason or "failed")

    def _settle_cancelled(self, attempt: Attempt) -> None:
        assert isinstance(attempt.reports, list)
        item = attempt.test.item
        if "exited" not in attempt.notes:
            cause = "interrupted: the run was stopped while this test was in flight"
            self._junit.add_error(pytest.TestReport(item.nodeid, item.location, {}, "failed", cause, "setup"))
        elif any(report["when"] != "setup" for report in attempt.reports):
            self._replayer.replay(attempt)  # `pytest.exit` in a teardown leaves the test its result
            self.reported += 1

    def add_error(self, subject: str, text: str) -> None:
        """Not through the hooks: `--lf` would remember for ever a test that does not exist."""
        report = pytest.TestReport(
            f"outlast::{subject}", ("outlast", None, subject), {}, "failed", text, "teardown"
        )
        self._junit.add_error(report)
        self._session.testsfailed += 1
        self.errors += 1
        if terminal := self._session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.stats.setdefault("error", []).append(report)
