"""A campaign as Markdown."""

from collections.abc import Iterator

from outlast._analysis.intervals import Verdict
from outlast._campaign import tables
from outlast._report import markdown
from outlast._report.campaign import logs
from outlast._report.campaign.attention import concerns
from outlast._report.campaign.changes import changes
from outlast._report.campaign.history import Entry, History
from outlast._report.campaign.results import Record, Results
from outlast._report.text import end_of_log
from outlast._system.quantities import counted


def lines(results: Results) -> Iterator[str]:
    history, counts = History(results), results.counts
    yield from markdown.heading(
        f"{counts['passed']:,} of {counted(len(results.records), 'cell')} passed", counts
    )
    found = concerns(results, history)
    for concern in found[: markdown.MOST_ROWS]:
        record, attempt = concern.record, concern.record.deciding
        yield f"### {concern.mark.words}: {tables.code(record.cell.id)}\n\n{tables.code(concern.why)}\n"
        if concern.turn and (concern.turn[0] or record.commit):
            yield f"Failing since {tables.code(_since(history, record, *concern.turn))}\n"
        if concern.blocks:
            yield f"Blocks {counted(concern.blocks, 'cell')}.\n"
        if attempt and attempt.final:
            path = results.campaign.folder.log(attempt.id)
            telling = "\n".join(line.text for line in logs.failure_lines(path, record, attempt))
            if text := telling or end_of_log(path, 25):
                yield markdown.folded("From its log", text)
    if len(found) > markdown.MOST_ROWS:
        yield f"And {counted(len(found) - markdown.MOST_ROWS, 'further cell')}.\n"
    moved = [each for each in changes(history) if each.stands]
    rows = [
        (
            each.mark.words,
            each.record.cell.id,
            each.words,
            f"since {_since(history, each.record, each.before, each.since, each.name)}",
        )
        for each in moved[: markdown.MOST_ROWS]
    ]
    yield from markdown.listing("Changes in metrics", rows, len(moved))
    for job, (axis, base, table) in list(results.verdicts.items())[: markdown.MOST_ROWS]:
        differing = [row for row in table.comparisons if row.verdict in (Verdict.WORSE, Verdict.BETTER)]
        title = f"{tables.code(f'{job} against {axis}={base}')}: {tables.tally(table)}"
        said = [(row.verdict, row.cell, f"{row.metric}, ratio {tables.fields(row)[5]}") for row in differing]
        yield from markdown.listing(title, said) if said else [f"{title}\n"]


def _since(
    history: History, record: Record, good: Entry | None, bad: Entry, metric: str | None = None
) -> str:
    if bad.period.kind != "commit":
        return bad.period.label
    culprit = history.first_bad(record, good, bad, metric)
    commit, untested = history.results.commits[culprit or bad.period.name], history.untested(good, bad)
    doubt = f", or one of the {len(untested)} untested commits before it" if untested else ""
    return f"{commit.hash[:7]} {commit.subject}".rstrip() + (", by bisection" if culprit else doubt)
