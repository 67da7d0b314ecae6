"""`outlast flaky`: what the runs say of their tests, as text and as JSON."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from outlast._report.suite.runs import Run, Runs
from outlast._report.suite.trends import Growth, Past, Trends
from outlast._system.quantities import counted, format_duration, format_size
from outlast._system.text import printable

_MOST = 30  # lines of a section


def as_json(runs: Runs) -> str:
    trends = Trends(runs)

    def of_past(past: Past) -> dict[str, Any]:
        counts = {"runs": len(past.results), "failed": len(past.failures), "rate": past.rate}
        return {"test": past.test, **counts, "reason": past.reason or None}

    def of_growth(found: Sequence[Growth]) -> list[dict[str, Any]]:
        return [each._asdict() | _since(each.since) for each in found]

    failing = [
        {"test": each.past.test, "new": each.is_new, **_since(each.since), "reason": each.result.reason}
        for each in trends.failing
    ]
    return json.dumps(
        {
            "format": 1,
            "runs": len(runs.all),
            "failed": runs.failed,
            "flaky": list(map(of_past, trends.flaky)),
            "failing": failing,
            "slower": of_growth(trends.slower),
            "larger": of_growth(trends.larger),
            "quarantined": [
                of_past(past) | {"streak": past.streak, "steady": past.is_steady}
                for past in trends.quarantined
            ],
        }
    )


def _since(run: Run) -> dict[str, str | None]:
    return {"since": run.name, "commit": run.checkout.commit_hash}


def sections(trends: Trends) -> dict[str, list[tuple[str, str]]]:
    """The listing's sections by title. Each row is a test, and what there is to say of it."""
    return {
        "Flaky": [
            (
                past.test,
                f"{past.rate:.0%}, {len(past.failures)} of {counted(len(past.results), 'run')}: {past.reason}",
            )
            for past in trends.flaky
        ],
        "Failing": [(each.past.test, f"{each.age}: {each.result.reason}") for each in trends.failing],
        "Slower": [
            (
                each.test,
                f"{format_duration(each.old)} to {format_duration(each.new)}, since {each.since.label}",
            )
            for each in trends.slower
        ],
        "Larger": [
            (each.test, f"{format_size(each.old)} to {format_size(each.new)}, since {each.since.label}")
            for each in trends.larger
        ],
        "Quarantined": [
            (
                past.test,
                f"{'steady: ' if past.is_steady else ''}has passed {counted(past.streak or 0, 'run')} in a row",
            )
            for past in sorted(trends.quarantined, key=lambda past: -(past.streak or 0))
        ],
    }


def as_text(runs: Runs) -> Iterator[str]:
    trends = Trends(runs)
    for title, rows in sections(trends).items():
        if rows:
            yield title
            yield from (printable(f"  {test}  {words}") for test, words in rows[:_MOST])
        if len(rows) > _MOST:
            yield f"  and {len(rows) - _MOST:,} more, which --json lists"
    yield f"{counted(len(trends.flaky), 'flaky test')} in {counted(len(runs.all), 'run')}"
