"""The latest pytest runs as Markdown."""

from collections.abc import Iterator

from outlast._campaign.tables import code
from outlast._report import markdown
from outlast._report.suite.flaky import sections
from outlast._report.suite.problems import problems
from outlast._report.suite.runs import Runs
from outlast._report.suite.trends import Trends
from outlast._system.quantities import counted

_NAMED = 5  # tests of one problem


def lines(runs: Runs) -> Iterator[str]:
    trends = Trends(runs)
    yield from markdown.heading(f"pytest: {runs.headline}", runs.counts)
    yield from (f"> Warning: {code(trouble)}\n" for trouble in runs.troubles[: markdown.MOST_ROWS])
    for subject, text in [each for run in runs.latest for each in run.errors.items()][:_NAMED]:
        yield f"### Error: {code(subject)}\n\n{markdown.folded('Traceback', text)}"
    found = problems(trends.failing)
    for problem in found[: markdown.MOST_ROWS]:
        first, count = problem.failures[0], len(problem.failures)
        yield f"### {counted(count, 'test')}: {code(problem.reason)}\n"
        yield from (f"- {code(each.past.test)} {code(each.age)}" for each in problem.failures[:_NAMED])
        yield f"- and {count - _NAMED:,} more\n" if count > _NAMED else ""
        yield f"Run again: {code(first.run.rerun(first.past.test))}\n"
        if example := problem.example:
            yield markdown.folded("Traceback", example.traceback)
    if len(found) > markdown.MOST_ROWS:
        yield f"And {counted(len(found) - markdown.MOST_ROWS, 'further problem')}.\n"
    for title, rows in sections(trends).items():
        yield from markdown.listing(title, rows if title != "Failing" else ())
