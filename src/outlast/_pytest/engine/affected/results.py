"""A result as it is kept for later runs, and as an attempt of the run that reuses it."""

import time
from typing import Any

from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.ipc.messages import Details, PlainPass, Report
from outlast._scheduler.model import Outcome

# The rootdir that its texts name, the seconds of each phase or else the reports, and the details.
Saved = tuple[str, list[float] | list[Report], Details | None]


def save(attempt: Attempt, root: str) -> Saved:
    """All that reporters are told of the attempt, but for its captured output."""
    details = None
    if (given := attempt.details) and (
        given.warnings or given.junit_attributes or given.junit_suite_properties
    ):
        details = Details(
            warnings=given.warnings,
            junit_attributes=given.junit_attributes,
            junit_suite_properties=given.junit_suite_properties,
        )
    if isinstance(attempt.reports, tuple):
        return root, [seconds for seconds, _, _ in attempt.reports[2]], details
    return root, [report | {"sections": []} for report in attempt.reports], details


def reuse(test: Test, saved: Saved, root: str) -> Attempt:
    old_root, kept, details = saved
    item, now = test.item, time.time()
    parts: list[Any] = kept
    reports: list[Report] | PlainPass
    if parts and isinstance(parts[0], dict):
        reports = [_moved(report, old_root, root) | {"location": item.location} for report in parts]
        seconds = sum(report["duration"] for report in parts)
    else:
        reports = item.location, dict.fromkeys(item.keywords, 1), [(each, now, now) for each in parts]
        seconds = sum(parts)
    if details:
        details.warnings = [
            each._replace(filename=each.filename.replace(old_root, root, 1)) for each in details.warnings
        ]
    return Attempt(test, Outcome.PASSED, reports, started=now, seconds=seconds, details=details, reused=True)


def _moved(report: Report, old_root: str, root: str) -> Report:
    """The report, with a skip's file as it is named in this checkout."""
    if isinstance(place := report["longrepr"], tuple):
        return report | {"longrepr": (place[0].replace(old_root, root, 1), *place[1:])}
    return report
