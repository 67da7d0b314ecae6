"""A table of comparisons, as text and as Markdown."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from outlast._analysis.intervals import RISK, Verdict
from outlast._campaign.state.comparisons import Comparison, Mean, Table
from outlast._campaign.words import measure
from outlast._system.quantities import counted
from outlast._system.text import printable

_HEADINGS = ("verdict", "cell", "metric", "base", "this", "ratio", "interval", "n", "")
_WIDEST = 60  # a longer text does not push its whole column out
_COMMENT = 50_000  # characters of rows; GitHub takes a comment of 65,536
_MOST_NOTES = 10
_ORDER = (Verdict.WORSE, Verdict.BETTER, Verdict.UNSURE, Verdict.SAME)
_LEGEND = (
    "Values are medians. A ratio is the median of every sample over every one of the base."
    f" The intervals hold all together, with {1 - RISK:.0%} confidence."
)


def text(table: Table) -> Iterator[tuple[str, str]]:
    """The table's lines for a terminal, each with the style of its first word."""
    rows = [_HEADINGS, *map(fields, table.comparisons)]
    widths = [min(_WIDEST, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip(), row[0]
    yield "", ""
    for mean in _of_several(table):
        yield f"Geometric mean of {_subject(mean)}: {_ratio(mean.ratio)}, over {mean.cells} ratios", ""
    yield _LEGEND, ""
    yield tally(table), ""


def markdown(table: Table, title: str) -> Iterator[str]:
    """The table as Markdown, in which what has changed comes first and the rest is folded away."""
    yield f"### Benchmarks: {code(title)}\n\n**{tally(table)}**\n"
    for note in notes(table):
        yield f"> Warning: {code(note)}\n"
    room = _COMMENT
    for verdicts in (_ORDER[:2], _ORDER[2:]):
        rows = [row for verdict in verdicts for row in table.comparisons if row.verdict is verdict]
        if not rows:
            continue
        if folded := Verdict.SAME in verdicts:
            yield f"<details><summary>{len(rows):,} same or unsure</summary>\n"
        yield f"| {' | '.join(map(str.capitalize, _HEADINGS))} |\n|---|---|---|--:|--:|--:|---|--:|---|"
        for index, row in enumerate(rows):
            verdict, *texts, ratio, interval, count, note = fields(row)
            cells = [verdict if folded else f"**{verdict}**", *(code(it).replace("|", r"\|") for it in texts)]
            line = f"| {' | '.join([*cells, ratio, interval, count, note])} |"
            if (room := room - len(line)) < 0:
                yield f"\nAnd {len(rows) - index:,} more."
                break
            yield line
        yield "\n</details>\n" if folded else ""
    for mean in _of_several(table)[:_MOST_NOTES]:
        yield f"- Geometric mean of {code(_subject(mean))}: {_ratio(mean.ratio)}, over {mean.cells} ratios"
    yield f"\n{_LEGEND}"


def notes(table: Table) -> list[str]:
    """Warnings of why the table may mislead."""
    shown, more = [*table.warnings, *table.missing[:_MOST_NOTES]], len(table.missing) - _MOST_NOTES
    return [*shown, f"{more:,} more cells lack repeats"] if more > 0 else shown


def tally(table: Table) -> str:
    counts = Counter(row.verdict for row in table.comparisons)
    each = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in _ORDER if counts[verdict])
    return f"{counted(len(table.comparisons), 'comparison')}: {each}"


def _of_several(table: Table) -> list[Mean]:
    return [mean for mean in table.geometric_means if mean.cells > 1]


def _subject(mean: Mean) -> str:
    return printable(f"{mean.metric} with {mean.group}" if mean.group else mean.metric)


def fields(row: Comparison) -> Sequence[str]:
    medians = ("-" if each is None else measure(each, row.unit) for each in (row.base_median, row.median))
    interval = "-" if row.low is None or row.high is None else f"{_ratio(row.low)} to {_ratio(row.high)}"
    count = str(row.samples) if row.samples == row.base_samples else f"{row.base_samples}, {row.samples}"
    texts = map(printable, (row.cell, row.metric, *medians))
    return row.verdict, *texts, _ratio(row.ratio), interval, count, row.note or ""


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.3f}" if 0.1 <= abs(ratio) < 100 else f"{ratio:.3g}"


def code(words: str) -> str:
    """Users' text as a code span, in which it is no markup and mentions nobody."""
    words = printable(words)[:500]
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {words} {fence}" if len(fence) > 1 or not words else f"`{words}`"
