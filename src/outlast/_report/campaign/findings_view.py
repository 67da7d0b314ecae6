"""As much of the findings as one page has room for."""

import shlex
from collections.abc import Callable

from outlast._campaign.state.incident import Incident
from outlast._report.campaign.excerpts import Line
from outlast._report.campaign.findings import Findings, mark_of
from outlast._report.campaign.results import Record, Results

_MOST_INCIDENTS = 50  # of troubles, and as many others
_MOST_CONCERNS = 200
_MOST_ROWS = 600  # in all incidents, besides a few for each of their metrics
_MOST_METRICS = 20  # of one incident
_MOST_EXCERPTS = 30


def bisect_command(incident: Incident) -> str:
    """The command that would confirm or clear an incident's commits. Empty if there is no call for one."""
    if not incident.commits or incident.bisected:
        return ""
    in_doubt = (each for each in incident.symptoms if each not in incident.cleared)
    symptom = next((each for each in in_doubt if each.is_trouble and not each.was_lost), None)
    if symptom is None:
        return ""
    words = ["outlast", "bisect", symptom.cell.id]
    if symptom.move:
        good, bad = symptom.ends
        words += ["--metric", symptom.move.metric, "--good", good[:10], "--bad", bad[:10]]
    return shlex.join(words)


class FindingsView:
    # For the templates.
    bisect_command = staticmethod(bisect_command)
    mark_of = staticmethod(mark_of)

    def __init__(self, findings: Findings, results: Results, excerpt: Callable[[Record], list[Line]]) -> None:
        self.findings, self.by_id = findings, results.by_id
        troubles, others = findings.troubles, findings.others
        self.troubles, self.others = troubles[:_MOST_INCIDENTS], others[:_MOST_INCIDENTS]
        self.concerns = findings.concerns[:_MOST_CONCERNS]
        self.more_troubles = len(troubles) - len(self.troubles) + len(findings.concerns) - len(self.concerns)
        self.more_others = len(others) - len(self.others)
        self.anchors = {each: f"i{place}" for place, each in enumerate([*self.troubles, *self.others], 1)}
        # A cell's own page is the last place to look, and a benchmark tool's file may give hundreds of metrics.
        cells = {symptom.cell for each in self.anchors for symptom in each.symptoms}
        self.most_metrics = _MOST_METRICS if len(cells) > 1 else _MOST_ROWS
        lists = sum(min(len(each.moves), self.most_metrics) + 1 for each in self.anchors)
        self.most_cells = min(_MOST_CONCERNS, max(3, _MOST_ROWS // max(1, lists)))

        self.excerpts: dict[Record, list[Line]] = {}
        groups = [findings.concerns_of(each) for each in self.troubles]
        # One cell of each incident comes before the second of any.
        in_turns = [group[0] for group in groups if group] + self.concerns
        in_turns += [each for group in groups for each in group[1:_MOST_EXCERPTS]]
        for concern in in_turns[:_MOST_EXCERPTS]:
            self.excerpts[concern.record] = excerpt(concern.record)
        for group in groups:
            self._drop_repeated_excerpts([each.record for each in group])

    @property
    def records(self) -> list[Record]:
        """The cells that it may show."""
        lists = (own for each in self.anchors for own in (each.failures, *each.moves[: self.most_metrics]))
        shown = [self.by_id[each.cell.id] for own in lists for each in own[: self.most_cells]]
        return shown + [each.record for each in self.concerns]

    def _drop_repeated_excerpts(self, records: list[Record]) -> None:
        seen = set()
        for record in records:
            if (text := tuple(line.text for line in self.excerpts.get(record, ()))) in seen:
                self.excerpts.pop(record, None)
            seen.add(text)
