"""What outlast adds to pytest's output: notices as the run goes, and a closing section. Main process."""

import time
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import pytest

from outlast._pytest.compat import internals
from outlast._system.quantities import format_duration, format_size

if TYPE_CHECKING:
    from outlast._pytest.main.attempt import Attempt
    from outlast._pytest.main.workers.proxy import Handle

_LONGEST_SILENCE = 600.0


class Console:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._closing: list[tuple[str, dict[str, bool]]] = []

    @property
    def terminal(self) -> pytest.TerminalReporter | None:
        terminal: pytest.TerminalReporter | None = self._config.pluginmanager.get_plugin("terminalreporter")
        return terminal

    def notice(self, text: str, routine: bool = False) -> None:
        """`-q` hides what is routine."""
        if (terminal := self.terminal) and not (routine and self._config.get_verbosity() < 0):
            internals.start_new_line(terminal)
            terminal.write_line(f"outlast: {text}", yellow=not routine)
            terminal.flush()

    def flush(self) -> None:
        if terminal := self.terminal:
            terminal.flush()

    def close_with(self, line: str, routine: bool = False, **markup: bool) -> None:
        if not (routine and self._config.get_verbosity() < 0):
            self._closing.append((line, markup))

    def write_closing_section(self, terminal: pytest.TerminalReporter) -> None:
        if self._closing:
            terminal.section("outlast")
        for line, markup in self._closing:
            terminal.write_line(line, **markup)


class Progress:
    """Names tests that run long and estimates the end, ever less often, so that a log of days stays short."""

    def __init__(self, console: Console, after: float, tests: int, expected_seconds: float) -> None:
        self._console, self._after = console, after
        self._tests, self._expected = tests, expected_seconds
        self._done, self._expected_done = 0, 0.0
        self._start = time.monotonic()
        self._next_estimate = after
        self._next_naming: dict[int, tuple[Hashable, float]] = {}  # by slot

    def count(self, expected_seconds: float) -> None:
        self._done += 1
        self._expected_done += expected_seconds

    def look(self, workers: Iterable["Handle"]) -> None:
        if not self._after:
            return
        now = time.monotonic()
        for worker in workers:
            if (test := worker.in_flight) or worker.collecting:
                attempt = (worker.brief.number, test)
                named, due = self._next_naming.get(worker.brief.slot, (None, 0))
                if (seconds := now - worker.since) >= (due if named == attempt else self._after):
                    self._next_naming[worker.brief.slot] = (attempt, _later(seconds))
                    what = test.item.nodeid if test else "a spawned worker's collection"
                    self._console.notice(
                        f"{what} has been running for {format_duration(int(seconds) or seconds)}"
                    )
        if (elapsed := now - self._start) >= self._next_estimate and 0 < self._done < self._tests:
            self._next_estimate = _later(elapsed)
            left = max(round(elapsed * (self._expected / self._expected_done - 1)), 1)
            self._console.notice(
                f"{self._done} of {self._tests} tests done; ETA {format_duration(left)}", routine=True
            )


def _later(seconds: float) -> float:
    return seconds + min(seconds, _LONGEST_SILENCE)


class Costs:
    """What supervision cost: replaced workers, the fixtures that they set up again, and memory."""

    def __init__(self) -> None:
        self._workers = 0
        self._replaced: Counter[str] = Counter()
        self._vacancies: dict[int, str | None] = {}
        self._set_up: set[Hashable] = set()
        self._set_up_again = 0.0
        self._most_grown = (0, "")

    def hired(self, slot: int) -> None:
        self._workers += 1
        if why := self._vacancies.pop(slot, None):
            self._replaced[why] += 1

    def gone(self, slot: int, why: str | None) -> None:
        self._vacancies[slot] = why

    def attempted(self, attempt: "Attempt") -> None:
        if attempt.grown > self._most_grown[0]:
            self._most_grown = (attempt.grown, attempt.test.item.nodeid)
        for instance, seconds in attempt.notes.get("fixtures", ()):
            self._set_up_again += seconds if (attempt.slot, instance) in self._set_up else 0
            self._set_up.add((attempt.slot, instance))

    def lines(self) -> list[str]:
        reasons = ", ".join(f"{count} {why}" for why, count in self._replaced.most_common())
        replaced = f"{self._replaced.total()} replaced ({reasons})" if reasons else "none replaced"
        lines = [f"workers: {self._workers} started, {replaced}"]
        if reasons or self._set_up_again >= 0.01:
            lines.append(f"fixtures: {format_duration(self._set_up_again)} spent setting them up again")
        if self._most_grown[0]:
            lines.append(
                f"peak memory: a worker grew by {format_size(self._most_grown[0])}, in {self._most_grown[1]}"
            )
        return lines
