"""The private parts of pytest's terminal that a live display needs."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import pytest

from outlast._pytest.compat import hooks, reporters


def stream_for_live_display(config: pytest.Config) -> TextIO | None:
    """The terminal, if pytest's own reporter would show only its dots there, and nothing else writes to it."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if type(reporter) is not pytest.TerminalReporter or not reporter._tw._file.isatty():
        return None
    is_wanted = (
        config.get_verbosity(pytest.Config.VERBOSITY_TEST_CASES) <= 0
        and config.getini("console_output_style") == "progress"
        and not reporters.output_is_live(config)
        and os.environ.get("TERM", "dumb") != "dumb"
        and not os.environ.get("CI")  # some services give a job a terminal, and keep all that is drawn on it
    )
    return reporter._tw._file if is_wanted else None


@contextlib.contextmanager
def without_dots(reporter: pytest.TerminalReporter, before_writing: Callable[[], None]) -> Iterator[None]:
    """Discard what the reporter writes for each result, and call `before_writing` before anything else."""
    writer: Any = reporter._tw
    write, is_muted = writer.write, False

    def write_unless_muted(*arguments: Any, **keywords: Any) -> None:
        if not is_muted:
            before_writing()
            write(*arguments, **keywords)

    def muted(function: Callable[..., object]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            nonlocal is_muted
            is_muted = True
            try:
                function(*arguments)
            finally:
                is_muted = False

        return call

    reporters.start_new_line(reporter)
    reporter._show_progress_info, reporter.showfspath = False, False
    with contextlib.ExitStack() as undo:
        for each in hooks.implementations(reporter.config, "pytest_runtest_logreport"):
            if each.plugin is reporter:
                undo.callback(hooks.replace, each, each.function)
                hooks.replace(each, muted(each.function))
        undo.callback(vars(writer).pop, "write")
        writer.write = write_unless_muted
        yield


@contextlib.contextmanager
def dots_held_back(config: pytest.Config, more_follow: bool) -> Iterator[None]:
    """Show nothing for the results that are reported meanwhile, unless each test is to have a line."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if (
        type(reporter) is not pytest.TerminalReporter
        or config.get_verbosity(pytest.Config.VERBOSITY_TEST_CASES) > 0
    ):
        yield
        return
    before = reporter._show_progress_info, reporter.showfspath
    with without_dots(reporter, lambda: None):
        yield
    if more_follow:
        reporter._show_progress_info, reporter.showfspath = before


def coloured(reporter: pytest.TerminalReporter, text: str, **markup: bool) -> str:
    return reporter._tw.markup(text, **markup)


def set_width(reporter: pytest.TerminalReporter, columns: int) -> None:
    reporter._tw.fullwidth = reporter._screen_width = columns


def write_traceback(reporter: pytest.TerminalReporter, report: pytest.TestReport) -> None:
    report.toterminal(reporter._tw)
