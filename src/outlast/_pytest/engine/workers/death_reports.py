"""The reports for an attempt that no worker has lived to make."""

import time
from collections.abc import Iterable
from typing import Any, Literal

import pytest

from outlast._pytest.common.output import Sections
from outlast._pytest.compat.reporters import subtest_of
from outlast._pytest.ipc.messages import Report

When = Literal["setup", "call", "teardown"]


def _make_report(
    item: pytest.Item,
    when: When,
    cause: str | None = None,
    sections: Iterable[tuple[str, str]] = (),
    seconds: float = 0,
) -> Report:
    outcome: Literal["passed", "failed"] = "passed" if cause is None else "failed"
    keywords: Any = dict.fromkeys(item.keywords, 1)
    now = time.time()
    report = pytest.TestReport(
        item.nodeid,
        item.location,
        keywords,
        outcome,
        cause,
        when,
        sections=sections,
        duration=seconds,
        start=now - seconds,
        stop=now,
    )
    data: Report = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
    return data


def skip_reports(item: pytest.Item, reason: str) -> list[Report]:
    """The reports of a test that is skipped before any worker has seen it."""
    place = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {reason}")
    return [
        _make_report(item, "setup") | {"outcome": "skipped", "longrepr": place},
        _make_report(item, "teardown"),
    ]


def complete_reports(
    item: pytest.Item,
    sent: list[Report],
    when: When,
    cause: str | None,
    output: Sections,
    seconds: float,
) -> list[Report]:
    """Add to the `sent` reports the plain passes that the worker was holding, the failure, and a closing teardown."""
    by_phase = {report["when"]: report for report in sent if not subtest_of(report)}
    if when in by_phase:  # it died after this phase's report had left
        when = "call" if when == "setup" and by_phase[when]["outcome"] == "passed" else "teardown"
    reports = [report for report in sent if report["when"] != "teardown"]
    if when != "setup" and "setup" not in by_phase:
        reports.insert(0, _make_report(item, "setup"))
    if when == "teardown" and "call" not in by_phase and reports[0]["outcome"] == "passed":
        reports.append(_make_report(item, "call"))
    earlier: Sections = max((report["sections"] for report in by_phase.values()), key=len, default=[])
    sections = [*earlier, *((f"Captured {name} {when}", text) for name, text in output if text)]
    spent = sum(report["duration"] for report in by_phase.values())
    reports.append(_make_report(item, when, cause, sections, max(seconds - spent, 0)))
    if when != "teardown":
        reports.append(_make_report(item, "teardown", None, sections))
    return reports


def own_frames(dump: str) -> str:
    """A stack dump without the dozens of frames that lead from pytest's start to the test."""
    kept = []
    for thread in dump.split("\n\n"):
        lines = [line for line in thread.splitlines() if not line.startswith("Extension modules:")]
        plumbing = [any(part in line for part in ("/_pytest/", "/pluggy/")) for line in lines]
        own = [
            number for number, line in enumerate(lines) if line.startswith("  File") and not plumbing[number]
        ]
        kept.append(
            "\n".join(lines[: plumbing.index(True, own[0])] if own and any(plumbing[own[0] :]) else lines)
        )
    return "\n\n".join(kept).strip()
