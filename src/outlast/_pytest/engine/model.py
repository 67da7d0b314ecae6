"""A test, one attempt at it, and why it failed."""

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

from outlast._pytest.compat.reporters import subtest_of
from outlast._pytest.ipc.messages import Details, DevicePeak, PlainPass, Report
from outlast._scheduler.model import NOTHING, Outcome

UNKNOWN_SECONDS = 0.002  # the ledger keeps no time for quick tests


@dataclass(eq=False, slots=True)
class Test:
    __test__ = False

    item: pytest.Item
    index: int  # in `session.items`
    key: str  # the node id, made unique
    timeout: float
    retries: int
    func_only: bool = False  # the timeout spares its fixtures
    memory_limit: int = 0  # 0 is none
    ranks: int = 0  # 0 for an ordinary test
    uses_mpi: bool = False  # to start its ranks
    serial: bool = False
    fresh: bool = False
    group: Hashable | None = None
    group_goes_on: bool = False  # after it, in the same worker
    needs: Mapping[str, float] = field(default_factory=lambda: NOTHING)
    seconds: float = UNKNOWN_SECONDS  # expected
    failed_last_time: bool = False
    quarantined: bool = False
    always: bool = False  # it runs, whatever has changed
    inputs: Sequence[str] = ()  # patterns of files, and variables, on which it depends unseen

    def __repr__(self) -> str:
        return self.key


@dataclass(eq=False, slots=True)
class Attempt:
    test: Test
    outcome: Outcome  # PASSED for a skip too; LOST for a crash; CANCELLED when the run stopped
    reports: list[Report] | PlainPass
    slot: int = 0
    worker: int = 0
    place: int = 0  # in that worker's order, from 0
    started: float = field(default_factory=time.time)  # seconds since the epoch
    seconds: float = 0.0
    peak: int | None = None
    grown: int = 0
    details: Details | None = None
    vram: DevicePeak | None = None
    number: int = 1
    called_exit: bool = False  # it was cancelled by its own `pytest.exit`
    machine: str | None = None  # None for the main process's own
    reused: bool = False  # from an earlier run, so it had no worker

    def __repr__(self) -> str:
        return f"<{self.test} {self.outcome} in worker {self.worker}, attempt {self.number}, {self.seconds:.3f}s>"

    @property
    def failed(self) -> bool:
        return self.outcome not in (Outcome.PASSED, Outcome.CANCELLED)

    @property
    def full_reports(self) -> list[Report]:
        """Its reports, or none for a plain pass, which has nothing to them but times."""
        return self.reports if isinstance(self.reports, list) else []

    @property
    def skipped(self) -> bool:
        return any(report["outcome"] == "skipped" and not subtest_of(report) for report in self.full_reports)

    @property
    def result(self) -> str | None:
        """The test's result if no other attempt follows. Both pytest's hooks and the ledger are told this.

        It is None if the attempt shows nothing: an interrupted or skipped retry must not pass for a success.
        """
        reports = self.full_reports
        failed_phases = {report["when"] for report in reports if report["outcome"] == "failed"}
        cancelled = self.outcome is Outcome.CANCELLED
        if self.failed:
            # The quarantine does not excuse the teardown of fixtures that only other tests have used.
            others_failed = "teardown" in failed_phases and self.details and self.details.others_teardown
            if self.test.quarantined and not others_failed:
                return "quarantined"
            return "crashed" if self.outcome is Outcome.LOST else self.outcome.value
        if self.number > 1:
            return None if cancelled or self.skipped else "flaky"
        if cancelled and not self.called_exit:
            return "cancelled"
        # `pytest.exit` leaves the test a result only if its call had ended.
        if cancelled and all(report["when"] == "setup" for report in reports):
            return None
        return "failed" if failed_phases else "skipped" if self.skipped else "passed"

    @property
    def reason(self) -> str | None:
        """One line on why it failed."""
        for report in self.full_reports:
            if report["outcome"] == "failed":
                cause = report["longrepr"]
                if isinstance(cause, dict) and cause.get("reprcrash"):
                    cause = cause["reprcrash"]["message"]
                first, _, rest = str(cause).strip().partition("\n")
                if first.rstrip().endswith(":"):  # as NumPy's assertions begin
                    first = " ".join([first.rstrip(), rest.lstrip().partition("\n")[0]]).rstrip()
                return first[:200]
        return None

    @property
    def skip_reason(self) -> str | None:
        """Why it was skipped, or expected to fail."""
        for report in self.full_reports:
            if report["outcome"] == "skipped" and not subtest_of(report):
                if "wasxfail" in report:
                    return f"expected to fail: {report['wasxfail']}".removesuffix(": ")[:200]
                cause = report["longrepr"]  # its file, its line and its message
                message = cause[-1] if isinstance(cause, list | tuple) and cause else cause
                return str(message or "").removeprefix("Skipped: ")[:200]
        return None


class Finding(NamedTuple):
    cause: str
    culprits: Sequence[Test] = ()
    remark: str = ""
    head_start: float = 0.0  # that a rival needs; below zero if the victim does
    machine: str | None = None
    flags: Sequence[str] = ()  # that choose that machine
