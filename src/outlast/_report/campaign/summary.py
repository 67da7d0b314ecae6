"""A campaign as Markdown."""

from collections.abc import Iterator

from outlast._analysis.intervals import Verdict
from outlast._campaign import tables
from outlast._campaign.state.incident import Incident
from outlast._report import markdown
from outlast._report.campaign import logs
from outlast._report.campaign.attention import Concern
from outlast._report.campaign.findings import findings, mark_of
from outlast._report.campaign.history import History
from outlast._report.campaign.results import Record, Results
from outlast._report.text import end_of_log
from outlast._system.quantities import counted, some_of

_NAMED = 10  # cells, and metrics, of one incident


def lines(results: Results) -> Iterator[str]:
    history, counts = History(results), results.counts
    yield from markdown.heading(
        f"{counts['passed']:,} of {counted(len(results.records), 'cell')} passed", counts
    )
    found = findings(history)
    for incident in found.troubles[: markdown.MOST_ROWS]:
        yield from _incident(incident, found.concerns_of(incident), results)
    for concern in found.concerns[: markdown.MOST_ROWS]:
        yield f"### {concern.mark.words}: {tables.code(concern.record.cell.id)}\n\n{tables.code(concern.why)}\n"
        if concern.turn and (concern.turn[0] or concern.record.commit):
            yield f"Failing since {concern.turn[1].period.label}.\n"
        if concern.blocks:
            yield f"Blocks {counted(concern.blocks, 'cell')}.\n"
        yield from _excerpt(concern.record, results)
    if more := sum(len(each[markdown.MOST_ROWS :]) for each in (found.troubles, found.concerns)):
        yield f"And {more:,} more.\n"
    others = [each for each in found.others if any(one.stands for one in each.symptoms)]
    rows = [_change(each) for each in others[: markdown.MOST_ROWS]]
    yield from markdown.listing("Other changes" if found.troubles else "Changes", rows, len(others))
    for job, (axis, base, table) in list(results.verdicts.items())[: markdown.MOST_ROWS]:
        differing = [row for row in table.comparisons if row.verdict in (Verdict.WORSE, Verdict.BETTER)]
        title = f"{tables.code(f'{job} against {axis}={base}')}: {tables.tally(table)}"
        said = [(row.verdict, row.cell, f"{row.metric}, ratio {tables.fields(row)[5]}") for row in differing]
        yield from markdown.listing(title, said) if said else [f"{title}\n"]


def _change(incident: Incident) -> tuple[str, str, str]:
    suspects = f"suspects: {'; '.join(incident.suspects)}" if incident.suspects else ""
    return mark_of(incident.moves[0]).words, str(incident), suspects


def _incident(incident: Incident, concerns: list[Concern], results: Results) -> Iterator[str]:
    yield f"### {tables.code(incident.heading)}: {incident.extent}\n"
    if incident.suspects:
        yield f"Suspects: {'; '.join(map(tables.code, incident.suspects))}.\n"
    if incident.evidence:
        yield f"{incident.evidence}\n"
    for concern in concerns[:_NAMED]:
        blocks = f", and blocks {counted(concern.blocks, 'cell')}" if concern.blocks else ""
        yield f"- {concern.mark.words}: {tables.code(concern.record.cell.id)} {tables.code(concern.why)}{blocks}"
    if len(concerns) > _NAMED:
        yield f"- and {len(concerns) - _NAMED:,} more"
    for symptoms in incident.moves[:_NAMED]:
        cells = tables.code(some_of([each.cell.id for each in symptoms], 2))
        yield f"- {mark_of(symptoms).words}: {tables.code(incident.size_of(symptoms))} in {cells}"
    if len(incident.moves) > _NAMED:
        yield f"- and {counted(len(incident.moves) - _NAMED, 'more metric')}"
    yield ""
    if concerns:
        yield from _excerpt(concerns[0].record, results)


def _excerpt(record: Record, results: Results) -> Iterator[str]:
    if (attempt := record.deciding) and attempt.final:
        path = results.campaign.folder.log(attempt.id)
        telling = "\n".join(line.text for line in logs.failure_lines(path, record, attempt))
        if text := telling or end_of_log(path, 25):
            yield markdown.folded("From its log", text)
