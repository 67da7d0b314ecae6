"""Giving a test's final attempt to pytest's hooks, as one block, as if it had just run here. Main process."""

import copy
import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any, cast

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc import messages as wire
from outlast._pytest.main.attempt import Attempt
from outlast._pytest.main.results.junit import JUnit


class Replayer:
    def __init__(self, config: pytest.Config, junit: JUnit, adapters: Sequence[Adapter]) -> None:
        self._config, self._junit, self._adapters = config, junit, adapters
        self._hooks: dict[object, Any] = {}
        self._terminal = getattr(config.pluginmanager.get_plugin("terminalreporter"), "__dict__", {})

    def replay(self, attempt: Attempt) -> None:
        item, notes = attempt.test.item, attempt.notes
        if (hook := self._hooks.get(item.parent)) is None:
            hook = self._hooks[item.parent] = item.ihook  # the conftest files that apply to it
        reports, nodeid = self._rebuild(item, attempt.reports), item.nodeid
        location = reports[0].location if reports else item.location
        if notes and reports:
            self._junit.add_notes(reports[0], notes)
        # The terminal would flush after every result. The supervisor does it once for each round of them.
        self._terminal["flush"] = _nothing
        try:
            hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
            for report in reports:
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
        finally:
            del self._terminal["flush"]
        if notes:
            for note in notes.get("warnings", ()):
                arguments = {
                    "warning_message": _warning(note),
                    "nodeid": nodeid,
                    "when": "runtest",
                    "location": None,
                }
                hook.pytest_warning_recorded.call_historic(kwargs=arguments)
            for adapter in self._adapters:
                if adapter.name in notes:
                    adapter.receive_test(notes[adapter.name])

    def first_failure(self, attempt: Attempt) -> pytest.TestReport:
        reports = self._rebuild(attempt.test.item, attempt.reports)
        return next((report for report in reports if report.failed), reports[-1])

    def failed_teardown(self, attempt: Attempt) -> pytest.TestReport | None:
        reports = self._rebuild(attempt.test.item, attempt.reports)
        return next((report for report in reports if report.failed and report.when == "teardown"), None)

    def _rebuild(
        self, item: pytest.Item, sent: list[wire.Report] | wire.PlainPass
    ) -> list[pytest.TestReport]:
        if isinstance(sent, tuple):
            nodeid, (location, keywords, (setup, call, teardown)) = item.nodeid, sent
            return [
                pytest.TestReport(nodeid, location, keywords, "passed", None, "setup", (), *setup),
                pytest.TestReport(nodeid, location, keywords, "passed", None, "call", (), *call),
                pytest.TestReport(nodeid, location, keywords, "passed", None, "teardown", (), *teardown),
            ]
        return [self._from_data(data) for data in sent]

    def _from_data(self, data: wire.Report) -> pytest.TestReport:
        cause = data["longrepr"]
        # A copy, since the hook takes a traceback apart.
        traceback = copy.deepcopy(cause) if isinstance(cause, dict) else None
        report: Any = self._config.hook.pytest_report_from_serializable(
            config=self._config, data=data | {"longrepr": traceback}
        )
        report.longrepr = report.longrepr or cause
        if subtest := data.get("_subtest.context"):
            report.context.kwargs.update(subtest["kwargs"])  # which the hook has quoted a second time
        return cast(pytest.TestReport, report)


def _nothing() -> None:
    pass


def _warning(note: wire.WarningNote) -> warnings.WarningMessage:
    category = _category(note.module, note.category)
    message = category.__new__(category)
    message.args = (note.text,)
    source = object() if note.has_source else None
    return warnings.WarningMessage(message, category, note.filename, note.lineno, None, note.line, source)


@functools.cache
def _category(module: str, name: str) -> type[Warning]:
    """The real class if it is loaded here and prints its argument as it is; else one that passes for it."""
    real = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(real, type) and issubclass(real, Warning)):
        return type(name, (Warning,), {"__module__": module})
    if real.__str__ is Warning.__str__ and isinstance(real.__new__, type(Warning.__new__)):
        return real
    namespace = {
        "__module__": module,
        "__str__": Warning.__str__,
        "__repr__": Warning.__repr__,
        "__new__": Warning.__new__,
    }
    try:
        return type(name, (real,), namespace)
    except Exception:  # it forbids subclasses
        return type(name, (Warning,), {"__module__": module})
