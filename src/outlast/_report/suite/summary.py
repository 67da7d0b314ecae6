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
    yield from (f"{code(words)}\n" for words in trends.against_base)
    for _, test, run, result in runs.again[:_NAMED]:
        yield f"{code(test)} was run again, in {code(f'run {run.name}')}: {result.state}\n"
    found = problems(each for each in trends.failing if not each.base_has_it)
    for problem in found[: markdown.MOST_ROWS]:
        first, count = problem.failures[0], len(problem.failures)
        yield f"### {counted(count, 'test')}: {code(problem.reason)}\n"
        for each in problem.failures[:_NAMED]:
            fields = (each.past.test, problem.own_reason(each), each.result.manner, each.age)
            yield f"- {' '.join(code(field) for field in fields if field)}"
        yield f"- and {count - _NAMED:,} more\n" if count > _NAMED else ""
        yield f"Run again: {code(first.run.rerun(first.past.test))}\n"
        if example := problem.example:
            yield markdown.folded("Traceback", example.traceback)
    if len(found) > markdown.MOST_ROWS:
        yield f"And {counted(len(found) - markdown.MOST_ROWS, 'further problem')}.\n"
    if inherited := [each for each in trends.failing if each.base_has_it]:
        rows = [(each.past.test, each.result.reason) for each in inherited]
        yield from markdown.listing(f"Failing on {code(inherited[0].base or '')} too", rows)
    for title, section in sections(trends).items():
        yield from markdown.listing(title, section if title != "Failing" else ())
