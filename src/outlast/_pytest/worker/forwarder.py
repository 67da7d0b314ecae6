"""Gathering all that a test reports, for the main process. It never raises into a test."""

import os
import warnings
from typing import Any, Protocol

import pytest

from outlast._pytest.common.output import cut_sections
from outlast._pytest.compat.reporters import serialise
from outlast._pytest.compat.rerunfailures import deserves_retry
from outlast._pytest.inputs.file_uses import FILE_USES
from outlast._pytest.ipc.messages import (
    Details,
    DevicePeak,
    PartialReports,
    PlainPass,
    RecordedWarning,
    Report,
)
from outlast._pytest.ipc.scratch import CALL_SINCE, PHASE, Phase
from outlast._system.unpatched import real

_NO_DETAILS = Details()
_PLAIN_FIELDS = len(vars(pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call")))


class Outlet(Protocol):
    """A worker's end of its channel, or a plain run's tape."""

    row: "memoryview[float]"

    def send(self, message: object) -> None: ...


class Forwarder:
    """A plugin that sends reports on. Plain passes wait for the test's end, so that most tests cost one message."""

    def __init__(self, config: pytest.Config) -> None:
        self.failed = False
        self.counted = 0  # the failed reports of this test, as the session counts them
        self.details = Details()
        self.waited = 0.0  # for the next test, which is no part of the teardown's time
        self._config = config
        self._held: list[pytest.TestReport] = []
        self._sent = False
        self._item: pytest.Item | None = None
        self._renamed: str | None = None
        self._file_uses = config.stash[FILE_USES]
        self._file_uses.skip_what_is_known()

    def connect(self, channel: Outlet, max_output: int) -> None:
        self._channel, self._max_output, self._pid = channel, max_output, real.getpid()
        self.details = Details()

    def begin(self, item: pytest.Item, renamed: str | None) -> None:
        self._item = item
        self.failed = self._sent = False
        self.waited, self.counted = 0.0, 0
        self._renamed = renamed

    def leave_if_forked(self) -> None:
        """Exit, if this is a child that a test forked. Two workers on one channel would garble it."""
        if real.getpid() != self._pid:
            os._exit(int(self.failed))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.outcome == "failed" and not hasattr(report, "wasxfail"):
            self.counted += 1
        if self.failed and report.when == "call":
            # This hook is where failed subtests fail their parent. The terminal, now muted, would call it.
            self._config.hook.pytest_report_teststatus(report=report, config=self._config)
        self.failed |= report.outcome == "failed" and not hasattr(report, "wasxfail")
        self.leave_if_forked()
        self._held.append(report)
        if report.when == "teardown":
            report.duration = max(report.duration - self.waited, 0.0)
            return
        if not _is_plain(report):
            self.flush()
        if report.when == "setup" and report.outcome == "passed":
            row = self._channel.row
            row[CALL_SINCE], row[PHASE] = real.monotonic(), Phase.CALL
        elif not hasattr(report, "context"):  # which a subtest's report has
            self._channel.row[PHASE] = Phase.TEARDOWN

    def pytest_exception_interact(self, node: pytest.Item, call: pytest.CallInfo[Any]) -> None:
        if call.excinfo and isinstance(node, pytest.Item) and not deserves_retry(node, call.excinfo.value):
            self.details.retryable = False

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            found, kind = warning_message, warning_message.category
            self.details.warnings.append(
                RecordedWarning(
                    module=kind.__module__,
                    category=kind.__name__,
                    text=str(found.message),
                    filename=str(found.filename),
                    lineno=found.lineno,
                    line=found.line,
                    has_source=found.source is not None,
                )
            )

    def add_teardown_failure(self, report: pytest.TestReport) -> None:
        self.failed = True
        if self._held and self._held[-1].when == "teardown":
            earlier = self._held.pop()
            if earlier.failed:
                report.longrepr = f"{earlier.longrepr}\n\n{report.longrepr}"
        self._held.append(report)

    def flush(self) -> None:
        self._sent = True
        self._channel.send(PartialReports(self._serialise_held()))

    def finish(
        self, started: float, seconds: float, peaks: tuple[int, int], vram: DevicePeak | None
    ) -> object:
        """The test's last message, a `TestDone` as a bare tuple."""
        return self._take_reports(), self.failed, started, seconds, *peaks, self._take_details(), vram

    def _take_reports(self) -> list[Report] | PlainPass:
        held = self._held
        if len(held) == 3 and not self._sent and _is_plain(held[2]) and not self._renamed:
            self._held = []
            times = [(report.duration, report.start, report.stop) for report in held]
            return held[1].location, held[1].keywords, times
        return self._serialise_held()

    def _take_details(self) -> Details | None:
        self.details.files = self._file_uses.take_new()
        if self.details == _NO_DETAILS:
            return None
        details, self.details = self.details, Details()
        return details

    def _serialise_held(self) -> list[Report]:
        held, self._held = self._held, []
        reports = []
        for report in held:
            data = serialise(self._config, report)
            data["sections"] = cut_sections(data["sections"], self._max_output)
            if self._renamed:
                data["nodeid"] = self._renamed
            reports.append(data)
        return reports


def _is_plain(report: pytest.TestReport) -> bool:
    return (
        report.outcome == "passed"
        and type(report) is pytest.TestReport
        and not (report.sections or report.user_properties or report.longrepr)
        and len(vars(report)) == _PLAIN_FIELDS
    )
