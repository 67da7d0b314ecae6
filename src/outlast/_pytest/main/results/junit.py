"""What outlast adds to pytest's own JUnit file. Runs in the main process."""

from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement

import pytest

from outlast._pytest.compat.internals import junit_writer, xml_escape


class JUnit:
    """Does nothing without --junitxml."""

    def __init__(self, config: pytest.Config) -> None:
        self._writer = junit_writer(config)
        self._properties: set[tuple[str, str]] = set()

    def add_notes(self, report: pytest.TestReport, notes: Mapping[str, Any]) -> None:
        if self._writer:
            for name, value in notes.get("attributes", ()):
                self._writer.node_reporter(report).add_attribute(name, value)

    def add_suite_properties(self, properties: Iterable[tuple[str, str]]) -> None:
        # Each worker's session fixtures record the same ones again.
        for name, value in properties:
            if self._writer and (name, value) not in self._properties:
                self._properties.add((name, value))
                self._writer.add_global_property(name, value)

    def mark(self) -> int:
        return len(self._writer.node_reporters_ordered) if self._writer else 0

    def testcase_at(self, mark: int) -> Element | None:
        """The first testcase written since `mark`."""
        written = self._writer.node_reporters_ordered[mark:] if self._writer else []
        return written[0].to_xml() if written else None

    def add_error(self, report: pytest.TestReport) -> None:
        """A testcase that other plugins are not to take for a test's result."""
        if self._writer:
            self._writer.pytest_runtest_logreport(report)


def add_earlier_attempt(testcase: Element, tag: str, report: pytest.TestReport, reason: str) -> None:
    """As Maven Surefire writes them, which is what CI servers read."""
    kind = (
        reason.partition(":")[0] if reason.partition(":")[0].replace(".", "_").isidentifier() else "failure"
    )
    element = Element(tag, message=xml_escape(reason), type=xml_escape(kind))
    SubElement(element, "stackTrace").text = xml_escape(report.longreprtext)
    for name, text in (("system-out", report.capstdout), ("system-err", report.capstderr)):
        if text:
            SubElement(element, name).text = xml_escape(text)
    testcase.insert(sum(not child.tag.startswith("system-") for child in testcase), element)


def add_property(testcase: Element, name: str, value: str) -> None:
    if (properties := testcase.find("properties")) is None:
        testcase.insert(0, properties := Element("properties"))
    SubElement(properties, "property", name=name, value=xml_escape(value))
