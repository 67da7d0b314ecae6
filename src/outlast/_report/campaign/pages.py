"""A campaign's pages: the overview, one for each job and one for each cell."""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from outlast import __version__
from outlast._campaign import tables
from outlast._campaign.config.fingerprints import digest
from outlast._campaign.config.job import is_lister
from outlast._campaign.state.status import count_states, metric_names
from outlast._ledger.campaign.rows import Attempt, Bisection, Stage, commits_of
from outlast._report.campaign import branch, curves, grids, logs, plots
from outlast._report.campaign.excerpts import Line, gist
from outlast._report.campaign.findings import Findings, findings
from outlast._report.campaign.findings_view import FindingsView
from outlast._report.campaign.grids import Tags
from outlast._report.campaign.history import History, attempt_mark
from outlast._report.campaign.periods import Period
from outlast._report.campaign.results import NOISY, Record, Results
from outlast._report.campaign.tests import test_table
from outlast._report.charts import Chart, Figure, on_one_scale
from outlast._report.gallery import Gallery
from outlast._report.marks import MARKS, Mark
from outlast._report.parallel import for_each
from outlast._report.site import INDEX, Site
from outlast._report.text import end_of_log
from outlast._system.grouping import grouped_by
from outlast._system.machine import usable_cpus

# What keeps pages small, however large the campaign. Each page says what it has left out.
MOST_ATTEMPTS = 200  # on a cell's page, besides those that its history links to
_MOST_BISECTIONS = 50
_MOST_NEEDS = 20
_PANELS = 6  # charts of one metric and kind
_MARKS_ON_JOB = 30_000
_MARKS_ON_INDEX = 5_000
_TILES_ON_INDEX = 1000  # of one job
_TEXT_ON_INDEX = 600_000  # characters of ids, in tiles and histories
_LINES_OF_PASS, _LINES_OF_FAILURE = 10, 50

_LARGE = 1000  # cells; a smaller report keeps to one core, beside a soak that may be measuring
_MOST_PROCESSES = 4


@dataclass
class JobView:
    name: str
    records: Sequence[Record]
    matrix: grids.Matrix
    figures: list[Figure] = field(default_factory=list)
    more_charts: bool = False

    @property
    def page(self) -> str:
        return f"job-{self.name}.html"

    @property
    def counts(self) -> dict[str, int]:
        return count_states(record.status for record in self.records)

    @cached_property
    def metrics(self) -> list[str]:
        return metric_names([record.status for record in self.records])

    @property
    def culprits(self) -> set[str]:
        return {commit for record in self.records for commit in record.culprits}

    @property
    def legend(self) -> list[Mark]:
        return sorted({record.mark for record in self.records})


class AttemptView(NamedTuple):
    attempt: Attempt
    mark: Mark
    stale: bool
    values: list[tuple[str, float, str]]  # name, value and unit
    log: str | None
    check_log: str | None
    setup_log: str | None
    log_name: str
    page: str | None  # of its whole log
    failure_lines: list[Line]


def write(results: Results, site: Site) -> None:
    _Pages(results, site).write()


class _Pages:
    def __init__(self, results: Results, site: Site) -> None:
        self._results, self._site = results, site
        self._history = History(results)
        self._gallery = Gallery(site)
        self._findings = findings(self._history)
        self._of_job = self._findings.split(lambda cell: cell.job)
        self._of_cell = self._findings.split(lambda cell: cell)
        self._steps: dict[tuple[Record, str], list[Period]] = defaultdict(list)
        for incident in self._findings.incidents:
            for each in incident.symptoms:
                period = self._history.period_of(each.attempt)
                if each.move and period and (not each.since or each.before != each.since):
                    self._steps[results.by_id[each.cell.id], each.move.metric].append(period)
        self._shown = {record: self._attempts_of(record) for record in results.records}
        self._logs = logs.with_pages(
            results, ((key, each) for key in self._shown for each in self._shown[key])
        )
        self._failure_lines = cache(self._read_failure_lines)
        self._cell_figures: dict[Record, list[Figure]] = {}
        file = results.campaign.file
        self._common: dict[str, object] = {
            "name": results.campaign.home.name or file.name if file.stem == "outlast" else file.stem,
            "results": results,
            "history": self._history,
            "fields": tables.fields,
            "tally": tables.tally,
            "now": time.time(),
            "can_draw": self._gallery.available,
            "noisy_above": NOISY,
            "label_of": grids.label_of,
            "commits_of": commits_of,
        }

    def write(self) -> None:
        jobs = [JobView(name, each, grids.matrix(each)) for name, each in self._results.jobs.items()]
        measured = [job for job in jobs if job.metrics]
        for done, job in enumerate(measured):
            self._chart_job(job, share=max(1, self._gallery.room // (len(measured) - done)))
        self._chart_cells()
        records = self._results.records
        processes = min(usable_cpus(), _MOST_PROCESSES) if len(records) >= _LARGE else 1
        self._gallery.draw(processes)
        for_each(records, self._cell, processes)
        for_each(jobs, self._job, processes)
        for page in (
            [record.page for record in records]
            + [job.page for job in jobs]
            + list(map(_log_page, self._logs))
        ):
            self._site.keep(page)
        self._index(jobs)

    def _page(self, page: str, template: str, **values: object) -> None:
        self._site.page(page, template, self._common | values)

    def _chart_job(self, job: JobView, share: int) -> None:
        if not self._gallery.available:
            return
        names = job.metrics
        found_curves = curves.find(job.records, names)
        on_curves = {name for places in found_curves.values() for name in places}
        kinds = [curves.charts(job.records, *each) for each in found_curves.items()]
        kinds += [plots.across(job.records, name) for name in names if name not in on_curves]
        kinds += [plots.over_time(job.records, name, self._history, self._steps) for name in names]
        panels = max(1, min(_PANELS, share // len(kinds)))
        charts: list[Chart] = []
        for kind in kinds:
            found = list(itertools.islice((chart for chart in kind if chart.drawable), panels + 1))
            charts += on_one_scale(found[:panels])
            job.more_charts |= len(found) > panels
        job.figures = self._gallery.add(charts[:share], job.name)
        job.more_charts |= len(job.figures) < len(charts)

    def _chart_cells(self) -> None:
        """Gives the remaining charts to single cells, starting with those that need attention."""
        troubled = self._view(self._findings, excerpts=False).records
        for record in dict.fromkeys(itertools.chain(troubled, self._results.records)):
            if not self._gallery.room:
                return
            names = metric_names([record.status])
            charts = [
                chart
                for each in curves.find([record], names).items()
                for chart in curves.charts([record], *each)
            ]
            for name in names:
                charts += plots.over_time([record], name, self._history, self._steps)
            self._cell_figures[record] = self._gallery.add(
                [chart for chart in charts if chart.drawable], record.cell.id
            )

    def _job(self, job: JobView) -> None:
        timetable = grids.timetable(job.records, self._history, _MARKS_ON_JOB)
        view = self._view(self._of_job.get(job.name))
        self._page(job.page, "job.html", job=job, timetable=timetable, tags=Tags(job.records), view=view)

    def _index(self, jobs: Sequence[JobView]) -> None:
        marks, text = _MARKS_ON_INDEX, _TEXT_ON_INDEX
        previews = []
        for job in jobs:
            cost = sum(4 * len(record.cell.id) + 300 for record in job.records)
            if fits := len(job.records) <= _TILES_ON_INDEX and cost <= text:
                text -= cost
            timetable = grids.timetable(job.records, self._history, marks) if fits else None
            too_large = timetable and (timetable.cells_left_out or marks < len(timetable.periods))
            if too_large or (timetable and timetable.periods[-1].kind == "sweep"):
                timetable = None
            marks -= len(timetable.periods) * (len(job.records) + 1) if timetable else 0
            previews.append((job, fits, timetable))
        shown = [record for job, fits, _ in previews if fits for record in job.records]
        view = self._view(self._findings)
        bisections = self._results.bisections[::-1][:_MOST_BISECTIONS]
        shown += [self._results.by_id[row.cell] for row in bisections]
        self._page(
            INDEX,
            "campaign.html",
            previews=previews,
            view=view,
            branch=branch.rows(self._history, [*view.anchors]),
            bisections=_by_answer(bisections),
            more_bisections=len(self._results.bisections) > len(bisections),
            behind=sum(record.behind for record in self._results.records),
            tags=Tags([*shown, *view.records]),
        )

    def _view(self, found: Findings | None, excerpts: bool = True) -> FindingsView:
        def excerpt(record: Record) -> list[Line]:
            attempt = record.deciding
            if not (excerpts and attempt and attempt.final and attempt.id in self._logs):
                return []
            return gist(self._failure_lines(attempt.id))

        return FindingsView(found or Findings(), self._results, excerpt)

    def _read_failure_lines(self, attempt: int) -> list[Line]:
        return logs.failure_lines(self._results.campaign.folder.log(attempt), *self._logs[attempt])

    def _attempts_of(self, record: Record) -> list[Attempt]:
        """The attempts that a cell's page shows: the newest, and those that something links to."""
        entries = self._history.entries[record][-grids.MOST_PERIODS :]
        linked = {
            entry.attempt.id
            for entry in (*entries, *(self._history.last_pass_and_first_failure(record) or ()))
            if entry
        }
        newest_first = enumerate(reversed(record.attempts))
        return [attempt for age, attempt in newest_first if age < MOST_ATTEMPTS or attempt.id in linked]

    def _cell(self, record: Record) -> None:
        results, cell, attempts = self._results, record.cell, self._shown[record]
        timetable = grids.timetable([record], self._history, _MARKS_ON_JOB)
        groups = [group for group in cell.needs if not is_lister(group.job)]
        needs = itertools.chain.from_iterable(group.cells for group in groups)
        current, keys = results.fingerprints.definition(cell)
        earlier = (attempt.definition for attempt in attempts if attempt.definition != current)
        own = self._of_cell.get(cell)
        self._page(
            record.page,
            "cell.html",
            record=record,
            tests=test_table(record),
            metrics=metric_names([record.status]),
            turn=self._history.last_pass_and_first_failure(record),
            view=self._view(Findings(own.incidents, [], own.failing) if own else None, excerpts=False),
            timetable=timetable,
            figures=self._cell_figures.get(record, []),
            needs=[results.by_id[need.id] for need in itertools.islice(needs, _MOST_NEEDS)],
            more_needs=max(0, sum(len(group.cells) for group in groups) - _MOST_NEEDS),
            attempts=[self._attempt(record, attempt) for attempt in attempts],
            definition=json.loads(keys),
            earlier={each: results.definitions[each] for each in earlier},
        )

    def _attempt(self, record: Record, attempt: Attempt) -> AttemptView:
        results, folder = self._results, self._results.campaign.folder
        passed = attempt.outcome == "passed"
        stale = not results.is_current(record.cell, attempt)
        mark = attempt_mark(record.cell, attempt)
        checked = attempt.stage == Stage.RUN and attempt.outcome == "failed" and not attempt.fault
        path = folder.log(attempt.id)
        has_page = attempt.id in self._logs
        failure_lines = (
            self._failure_lines(attempt.id)
            if has_page and attempt.outcome in ("failed", "timeout", "lost")
            else []
        )
        stamp = (
            digest(ascii((__version__, record.cell.id, logs.stamp(results, attempt), mark, failure_lines)))
            if has_page
            else ""
        )
        if has_page and not self._site.has(_log_page(attempt.id), stamp):
            values = {
                "record": record,
                "attempt": attempt,
                "mark": mark,
                "text": logs.whole(path, failure_lines),
            }
            self._site.page(_log_page(attempt.id), "log.html", self._common | values, stamp)
        check_log = setup_log = None
        if checked:
            check_log = end_of_log(folder.check_log(attempt.id), _LINES_OF_FAILURE, colours=True)
            setup_log = end_of_log(folder.setup_log(attempt.id), _LINES_OF_FAILURE, colours=True)
        return AttemptView(
            attempt=attempt,
            mark=MARKS["stale"]._replace(words=mark.words) if stale and passed else mark,
            stale=stale,
            values=[
                (name, value, results.unit_of(record.cell, attempt, name))
                for name, value in attempt.values.items()
            ],
            log=end_of_log(path, _LINES_OF_PASS if passed else _LINES_OF_FAILURE, colours=True),
            check_log=check_log,
            setup_log=setup_log,
            log_name=folder.log_name(attempt.id),
            page=_log_page(attempt.id) if has_page else None,
            failure_lines=failure_lines,
        )


def _by_answer(bisections: Sequence[Bisection]) -> list[list[Bisection]]:
    """Groups the bisections that have found one commit."""
    groups = grouped_by(
        bisections, lambda row: (row.candidates, bool(row.metric)) if row.outcome == "found" else row.id
    )
    return list(groups.values())


def _log_page(attempt: int) -> str:
    return f"logs/{attempt}.html"
