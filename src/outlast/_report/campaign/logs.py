"""Whole logs as pages, and the lines in them that say why an attempt failed."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator

from markupsafe import Markup

from outlast._campaign import logs
from outlast._campaign.config.job import Job
from outlast._campaign.config.values import listed
from outlast._campaign.state.bounds import breaches
from outlast._ledger.campaign.rows import Attempt, Fault
from outlast._report.campaign import excerpts
from outlast._report.campaign.excerpts import Line
from outlast._report.campaign.results import Record, Results
from outlast._report.colours import coloured_lines

_MOST_PAGES, _MOST_WITH_PASSES = 3000, 1000
_MOST_BYTES = 100_000_000  # of all the logs that have pages
_LONGEST = 10_000_000  # characters on a page, of which half are from the log's start


def with_pages(
    results: Results, shown: Iterable[tuple[Record, Attempt]]
) -> dict[int, tuple[Record, Attempt]]:
    """The attempts whose logs get a page, while there is room: standing failures, other failures, then passes."""

    def rank(each: tuple[Record, Attempt]) -> tuple[bool, bool, int]:
        record, attempt = each
        return attempt.outcome == "passed", attempt is not record.deciding, -attempt.id

    chosen: dict[int, tuple[Record, Attempt]] = {}
    room = _MOST_BYTES
    for record, attempt in sorted(shown, key=rank)[:_MOST_PAGES]:
        if attempt.outcome == "passed" and len(chosen) >= _MOST_WITH_PASSES:
            break
        size = min(stamp(results, attempt)[0], _LONGEST)
        if 0 < size <= room:
            chosen[attempt.id], room = (record, attempt), room - size
    return chosen


def stamp(results: Results, attempt: Attempt) -> tuple[int, int]:
    try:
        status = os.stat(results.campaign.folder.log(attempt.id))  # noqa: PTH116
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


def failure_lines(path: str, record: Record, attempt: Attempt) -> list[Line]:
    """The lines of a log that failed the attempt by one of the job's patterns, or else that mention an error."""
    job = record.cell.spec
    if attempt.fault == Fault.BOUNDS:
        return _out_of_bounds(path, job, attempt)
    own = excerpts.matching(_batches(path), listed(job.reject), last=False)
    return own if own or attempt.fault else excerpts.troubled(_batches(path))


def _out_of_bounds(path: str, job: Job, attempt: Attempt) -> list[Line]:
    """The lines that the metrics with bounds match. Of a metric with keys, only those of the keys at fault."""
    metrics = {
        each.pattern: (name, each.by) for name, each in job.metrics.items() if each.pattern and each.bounded
    }
    at_fault = breaches(job, attempt.values)

    def tells(match: re.Match[str]) -> bool:
        name, by = metrics[match.re.pattern]
        return by is None or f"{name}:{(match[by] or '').strip()}" in at_fault

    return excerpts.matching(_batches(path), list(metrics), last=True, tells=tells)


def whole(path: str, marked: Iterable[Line]) -> Markup:
    numbers = {line.number for line in marked if line.tells}
    kept: list[tuple[int, str]] = []
    end: deque[tuple[int, str]] = deque()
    head = tail = _LONGEST // 2
    middle: list[tuple[int, str]] = []
    for each in enumerate((line for batch in _batches(path) for line in batch), 1):
        if (head := head - len(each[1]) - 1) >= 0:
            kept.append(each)
            continue
        end.append(each)
        tail -= len(each[1]) + 1
        while tail < 0 and len(end) > 1:
            tail += len((gone := end.popleft())[1]) + 1
            middle = middle or [(0, "[this page leaves lines out here; `outlast logs` has them all]")]
            if gone[0] in numbers:
                middle.append(gone)
    kept += [*middle, *end]
    rendered = zip(kept, coloured_lines(text for _, text in kept), strict=True)
    return Markup(
        "\n".join(
            f'<mark id="l{number}">{html}</mark>' if number in numbers else html
            for (number, _), html in rendered
        )
    )


def _batches(path: str) -> Iterator[list[str]]:
    try:
        yield from logs.lines(path, on_cut=None, raw=True)
    except OSError:  # it has just been pruned
        return
