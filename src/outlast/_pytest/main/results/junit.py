"""What outlast adds to pytest's own JUnit file."""

from xml.etree.ElementTree import Element, SubElement

import pytest

from outlast._pytest.compat.junit import Writer, xml_escape
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Test


class JUnit:
    def __init__(self, writer: Writer, events: ev.Events) -> None:
        self._writer = writer
        self._properties: set[tuple[str, str]] = set()
        self._next_testcase = 0
        self._failed: dict[Test, Element] = {}
        events.on(ev.AttemptEnded, self._add_suite_properties)
        events.on(ev.AttemptRestored, self._add_suite_properties)
        events.on(ev.ReplayStarted, self._add_attributes)
        events.on(ev.FailureReplayed, self._add_earlier_attempts)
        events.on(ev.ReuseCounted, self._add_counts)
        events.on(ev.Diagnosed, self._add_cause)
        # Not through the hooks: other plugins are not to take these for a test's result.
        events.on(ev.ErrorOutsideTests, lambda event: writer.add_testcase(event.report))
        events.on(ev.TestInterrupted, self._add_interrupted)

    def _add_suite_properties(self, event: ev.AttemptEnded | ev.AttemptRestored) -> None:
        if event.attempt.details is None:
            return
        for pair in event.attempt.details.junit_suite_properties:
            if pair not in self._properties:  # each worker's session fixtures record the same ones again
                self._properties.add(pair)
                self._writer.add_suite_property(*pair)

    def _add_counts(self, event: ev.ReuseCounted) -> None:
        self._writer.add_suite_property("outlast.ran", str(event.ran))
        self._writer.add_suite_property("outlast.reused", str(event.reused))

    def _add_attributes(self, event: ev.ReplayStarted) -> None:
        self._next_testcase = self._writer.count_testcases()
        if event.attempt.details:
            for pair in event.attempt.details.junit_attributes:
                self._writer.add_attribute(event.first_report, *pair)

    def _add_earlier_attempts(self, event: ev.FailureReplayed) -> None:
        if self._next_testcase < self._writer.count_testcases():
            testcase = self._failed[event.test] = self._writer.testcase(self._next_testcase)
            for report, reason in event.earlier:
                _add_earlier_attempt(
                    testcase, "flakyFailure" if event.flaky else "rerunFailure", report, reason
                )

    def _add_cause(self, event: ev.Diagnosed) -> None:
        if (testcase := self._failed.get(event.test)) is not None:
            _add_property(testcase, "outlast.cause", event.cause)
            if event.culprit:
                _add_property(testcase, "outlast.culprit", event.culprit)

    def _add_interrupted(self, event: ev.TestInterrupted) -> None:
        item, cause = event.test.item, "interrupted: the run was stopped while this test was in flight"
        self._writer.add_testcase(pytest.TestReport(item.nodeid, item.location, {}, "failed", cause, "setup"))


def _add_earlier_attempt(testcase: Element, tag: str, report: pytest.TestReport, reason: str) -> None:
    """Add an attempt to a testcase in Maven Surefire's form, which is what CI servers read."""
    kind = (
        reason.partition(":")[0] if reason.partition(":")[0].replace(".", "_").isidentifier() else "failure"
    )
    element = Element(tag, message=xml_escape(reason), type=xml_escape(kind))
    SubElement(element, "stackTrace").text = xml_escape(report.longreprtext)
    for name, text in (("system-out", report.capstdout), ("system-err", report.capstderr)):
        if text:
            SubElement(element, name).text = xml_escape(text)
    testcase.insert(sum(not child.tag.startswith("system-") for child in testcase), element)


def _add_property(testcase: Element, name: str, value: str) -> None:
    if (properties := testcase.find("properties")) is None:
        testcase.insert(0, properties := Element("properties"))
    SubElement(properties, "property", name=name, value=xml_escape(value))
