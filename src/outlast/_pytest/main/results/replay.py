"""Giving a test's final attempt to pytest's hooks, as one block, as if it had just run here."""

import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.compat.reporters import HeldFlush, hide_nodes_from_terminal, rebuild
from outlast._pytest.compat.xdist_nodes import Nodes
from outlast._pytest.engine.events import ErrorOutsideTests, Events, ReplayStarted
from outlast._pytest.engine.model import Attempt
from outlast._pytest.ipc.messages import PlainPass, RecordedWarning, Report
from outlast._scheduler.model import Outcome

_PHASES: tuple[Literal["setup", "call", "teardown"], ...] = ("setup", "call", "teardown")


class Replayer:
    def __init__(
        self, config: pytest.Config, events: Events, adapters: Sequence[Adapter], nodes: Nodes
    ) -> None:
        self._config, self._emit, self._adapters = config, events.emit, adapters
        self._nodes = nodes
        hide_nodes_from_terminal(config)
        self._hooks: dict[object, Any] = {}
        self._held_flush = HeldFlush(config)  # the console flushes once for each round of results

    def replay(self, attempt: Attempt) -> None:
        item, details = attempt.test.item, attempt.details
        if (hook := self._hooks.get(item.parent)) is None:
            hook = self._hooks[item.parent] = item.ihook  # the conftest files that apply to it
        reports, nodeid = self._rebuild(item, attempt.reports), item.nodeid
        location = reports[0].location if reports else item.location
        fields = self._nodes.of(attempt.worker, attempt.slot).report_fields
        for report in reports:
            vars(report).update(fields, item_index=attempt.test.index)
            if attempt.reused:
                report.user_properties = [*report.user_properties, ("outlast.reused", "true")]
            elif attempt.machine:
                report.user_properties = [*report.user_properties, ("outlast.machine", attempt.machine)]
        if attempt.outcome is Outcome.LOST:
            self._nodes.crashed(next(report for report in reversed(reports) if report.failed))
        if attempt.failed and attempt.test.quarantined:
            _excuse(attempt, reports)
        if reports and (details or attempt.failed or attempt.number > 1):
            self._emit(ReplayStarted(attempt, reports[0]))
        with self._held_flush:
            hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
            for report in reports:
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
        if details:
            for warning in details.warnings:
                told = {
                    "warning_message": _warning(warning),
                    "nodeid": nodeid,
                    "when": "runtest",
                    "location": None,
                }
                hook.pytest_warning_recorded.call_historic(kwargs=told)
            for error in details.errors:
                self._emit(ErrorOutsideTests(f"after {item.name}", f"{nodeid}: {error}"))
            for adapter in self._adapters:
                if adapter.name in details.plugin_data:
                    adapter.receive_test(details.plugin_data[adapter.name])

    def reports_of(self, attempt: Attempt) -> list[pytest.TestReport]:
        return self._rebuild(attempt.test.item, attempt.reports)

    def first_failure(self, attempt: Attempt) -> pytest.TestReport:
        reports = self.reports_of(attempt)
        return next((report for report in reports if report.failed), reports[-1])

    def failed_teardown(self, attempt: Attempt) -> pytest.TestReport | None:
        reports = self.reports_of(attempt)
        return next((report for report in reports if report.failed and report.when == "teardown"), None)

    def _rebuild(self, item: pytest.Item, sent: list[Report] | PlainPass) -> list[pytest.TestReport]:
        if isinstance(sent, tuple):
            location, keywords, times = sent
            report = functools.partial(pytest.TestReport, item.nodeid, location, keywords, "passed", None)
            return [
                report(when, duration=duration, start=start, stop=stop)
                for when, (duration, start, stop) in zip(_PHASES, times, strict=True)
            ]
        return [rebuild(self._config, data) for data in sent]


def _excuse(attempt: Attempt, reports: list[pytest.TestReport]) -> None:
    """Turn a quarantined test's failures into expected ones, but for the teardown of other tests' fixtures."""
    for report in reports:
        if report.failed and not (
            report.when == "teardown" and attempt.details and attempt.details.others_teardown
        ):
            report.outcome, report.wasxfail = "skipped", f"quarantined: {attempt.reason}"


def _warning(warning: RecordedWarning) -> warnings.WarningMessage:
    category = _category(warning.module, warning.category)
    message = category.__new__(category)
    message.args = (warning.text,)
    source = object() if warning.has_source else None
    return warnings.WarningMessage(
        message, category, warning.filename, warning.lineno, line=warning.line, source=source
    )


@functools.cache
def _category(module: str, name: str) -> type[Warning]:
    """The real class if it is loaded here and prints its argument as it is; else one that passes for it."""
    real = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(real, type) and issubclass(real, Warning)):
        return type(name, (Warning,), {"__module__": module})
    if real.__str__ is Warning.__str__ and isinstance(real.__new__, type(Warning.__new__)):
        return real
    plain = {each: getattr(Warning, each) for each in ("__str__", "__repr__", "__new__")}
    try:
        return type(name, (real,), {"__module__": module} | plain)
    except Exception:  # it forbids subclasses
        return type(name, (Warning,), {"__module__": module})
