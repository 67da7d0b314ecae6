"""Whole logs as pages, and the lines in them that say why an attempt failed."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from markupsafe import Markup

from outlast._campaign import logs
from outlast._campaign.config.spec import listed
from outlast._ledger.campaign.rows import Attempt, Fault
from outlast._report.campaign.results import Record, Results
from outlast._report.colours import coloured_lines
from outlast._report.text import shortened, without_colours

_MOST_PAGES, _MOST_WITH_PASSES = 3000, 1000
_MOST_BYTES = 100_000_000  # of all the logs that have pages
_LONGEST = 10_000_000  # characters on a page, of which half are from the log's start
_MOST_FAILURE_LINES = 8
_AFTER = 2  # lines that are shown after one that tells, since a panic's reason often follows it
# In the order of how much they say, and in lower case.
_TROUBLE = (
    re.compile(
        r"panic|fatal|abort|assertion|segmentation fault|sanitizer|out of memory|killed|exception|\werror: "
    ),
    re.compile(r"(?<!no )(?<!\b0 )(?:\berror\b|\bfail(?:ed|ure)?\b)"),
)


class Line(NamedTuple):
    number: int  # from 1
    text: str
    tells: bool = True  # or else it only follows one that does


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
        patterns = [each.pattern for each in job.metrics.values() if each.pattern and each.bounded]
    else:
        patterns = listed(job.reject)
    own = list(map(re.compile, patterns))
    found: list[dict[int, Line]] = [{} for _ in range(1 + len(_TROUBLE))]
    start = 1
    for batch in _batches(path):
        lowered = "\n".join(batch).lower()
        for kind, lines in enumerate(found):
            if kind and (attempt.fault or not _TROUBLE[kind - 1].search(without_colours(lowered))):
                continue
            for index, line in enumerate(batch if kind or own else ()):
                if len(lines) >= _MOST_FAILURE_LINES * (1 + _AFTER) and attempt.fault != Fault.BOUNDS:
                    break
                if (
                    _TROUBLE[kind - 1].search(without_colours(line).lower())
                    if kind
                    else any(each.search(logs.as_shown(line)) for each in own)
                ):
                    for offset, text in enumerate(batch[index : index + 1 + _AFTER]):
                        lines[start + index + offset] = Line(
                            start + index + offset, shortened(text, 500), not offset
                        )
        start += len(batch)
    best = list(next(filter(None, found), {}).values())
    # The last match counts.
    return best[-_MOST_FAILURE_LINES * (1 + _AFTER) :] if attempt.fault == Fault.BOUNDS else best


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
