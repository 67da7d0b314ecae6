"""What outlast adds to pytest's output: notices as the run goes, and a closing section."""

import pytest

from outlast._pytest.compat import reporters
from outlast._pytest.engine.events import AttemptEnded, Events, FailureHeld, Notice, RetryStarted, Tick
from outlast._pytest.engine.model import Attempt
from outlast._system.text import printable


class Console:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._closing: list[tuple[str, dict[str, bool]]] = []

    def subscribe(self, events: Events) -> None:
        events.on(Notice, lambda event: self.notice(*event))
        events.on(RetryStarted, self._name_retry)
        events.on(AttemptEnded, self._on_attempt)
        events.on(FailureHeld, lambda event: self._name_failure(*event))
        if terminal := self.terminal:
            events.on(Tick, lambda _: terminal.flush())

    def _on_attempt(self, event: AttemptEnded) -> None:
        if event.attempt.failed and not event.final:
            self._name_failure(event.attempt, "to be retried")

    def _name_failure(self, attempt: Attempt, what_follows: str) -> None:
        """Show a failure now. pytest hears of it only once it is final, which may be hours away."""
        self.notice(f"failed, {what_follows}: {attempt.test.item.nodeid} - {attempt.reason}")

    def _name_retry(self, event: RetryStarted) -> None:
        self.notice(f"retry {event.retry} of {event.test.retries}, alone: {event.test.item.nodeid}")

    @property
    def terminal(self) -> pytest.TerminalReporter | None:
        terminal: pytest.TerminalReporter | None = self._config.pluginmanager.get_plugin("terminalreporter")
        return terminal

    def notice(self, text: str, routine: bool = False) -> None:
        """Print a line at once. `-q` hides one that is routine."""
        if (terminal := self.terminal) and not (routine and self._config.get_verbosity() < 0):
            reporters.start_new_line(terminal)
            terminal.write_line(f"outlast: {printable(text, several_lines=True)}", yellow=not routine)
            terminal.flush()

    def close_with(self, line: str, routine: bool = False, **markup: bool) -> None:
        if not (routine and self._config.get_verbosity() < 0):
            self._closing.append((printable(line, several_lines=True), markup))

    def write_closing_section(self, terminal: pytest.TerminalReporter) -> None:
        if self._closing:
            reporters.forget_current_file(terminal)
            terminal.section("outlast")
        for line, markup in self._closing:
            terminal.write_line(line, **markup)
