"""pytest's JUnit writer, which has no public interface."""

from collections.abc import Callable
from typing import Any
from xml.etree.ElementTree import Element

import pytest
from _pytest import junitxml

from outlast._pytest.ipc.messages import Details

xml_escape = junitxml.bin_xml_escape


class Writer:
    """Adds to the file that pytest writes for --junitxml. It is used in the main process."""

    def __init__(self, config: pytest.Config) -> None:
        self._writer = config.stash[junitxml.xml_key]
        self.add_suite_property = self._writer.add_global_property
        self.add_testcase = self._writer.pytest_runtest_logreport

    def add_attribute(self, report: pytest.TestReport, name: str, value: str) -> None:
        self._writer.node_reporter(report).add_attribute(name, value)

    def count_testcases(self) -> int:
        return len(self._writer.node_reporters_ordered)

    def testcase(self, index: int) -> Element:
        return self._writer.node_reporters_ordered[index].to_xml()


def is_written(config: pytest.Config) -> bool:
    return junitxml.xml_key in config.stash


def names_of(item: pytest.Item) -> tuple[str, str]:
    """The class name and the name of its testcase."""
    *holders, name = junitxml.mangle_test_address(item.nodeid)
    prefix = getattr(item.config.option, "junitprefix", None)
    return ".".join([prefix, *holders] if prefix else holders), xml_escape(name)


class StandIn:
    """What `record_testsuite_property` and `record_xml_attribute` find in a worker, in the writer's place."""

    def __init__(self, config: Any, details: Callable[[], Details]) -> None:
        self._details = details
        self.family = config.getini("junit_family")
        config.stash[junitxml.xml_key] = self

    def add_global_property(self, name: str, value: object) -> None:
        __tracebackhide__ = True
        if not isinstance(name, str):
            raise TypeError(f"name parameter needs to be a string, but {type(name).__name__} given")
        self._details().junit_suite_properties.append((name, str(value)))

    def node_reporter(self, _: object) -> "StandIn":
        return self

    def add_attribute(self, name: str, value: object) -> None:
        self._details().junit_attributes.append((str(name), str(value)))
