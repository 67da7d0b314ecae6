"""How each kind of result is drawn. No two share a sign, so that colour is never needed."""

from typing import NamedTuple

from outlast._campaign.words import on_rung


class Mark(NamedTuple):
    style: str  # a class in the style sheet
    sign: str
    words: str


MARKS = {
    mark.style: mark
    for mark in (
        Mark("passed", "✓", "passed"),
        Mark("failed", "✕", "failed"),
        Mark("spent", "■", "spent"),
        Mark("blocked", "⊘", "blocked"),
        Mark("pending", "·", "pending"),
        Mark("running", "▸", "running"),
        Mark("timeout", "T", "timeout"),
        Mark("lost", "?", "lost"),
        Mark("cancelled", "□", "cancelled"),
        Mark("skipped", "»", "skipped"),
        Mark("flaky", "~", "flaky"),
        Mark("quarantined", "Q", "quarantined"),
        Mark("worse", "↘", "worse"),
        Mark("better", "↗", "better"),
        Mark("same", "=", "same"),
        Mark("unsure", "≈", "unsure"),
        Mark("crashed", "!", "crashed"),
        Mark("unbuilt", "B", "build failed"),
        Mark("unfinished", "…", "unfinished"),
        Mark("stale", "○", "passed under an earlier definition"),
        Mark("noisy", "±", "noisy"),
    )
}
MARKS["not run"] = MARKS["pending"]._replace(words="not run")


def outcome_mark(outcome: str, rung: int, rungs: int) -> Mark:
    """The mark for an attempt's outcome. On a ladder, a rung after the first is part of the sign."""
    mark = MARKS[outcome]
    style = "late" if outcome == "passed" and rung > 1 else mark.style
    return Mark(style, f"{mark.sign}{rung}" if rung > 1 else mark.sign, on_rung(outcome, rung, rungs))
