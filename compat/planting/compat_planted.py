"""A pytest plugin that fails some of a project's tests once they have run, and the same ones in every process."""

import os
import zlib
from collections.abc import Generator

import pytest

_ONE_IN = int(os.environ["COMPAT_FAIL_ONE_IN"])  # now, since a test may empty the environment


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    # Not by the whole node id, which may hold a time or an address.
    case = (
        item.nodeid.partition("[")[0],
        sorted(getattr(getattr(item, "callspec", None), "indices", {}).items()),
    )
    is_chosen = zlib.crc32(repr(case).encode()) % _ONE_IN == 0
    if (
        is_chosen
        and type(report) is pytest.TestReport
        and report.when == "call"
        and report.passed
        and not hasattr(report, "wasxfail")
    ):
        report.outcome, report.longrepr = "failed", "a planted failure"
    return report
