"""The live display: on a terminal, a block of counts and running tests below all other output.

The cursor rests on the empty line above the block. Whatever else writes to the terminal then loses nothing, and after
a resize the block can be erased however the terminal has wrapped it.
"""

import contextlib
import os
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

import pytest

from outlast._pytest.compat import terminal
from outlast._pytest.engine.events import AttemptEnded, Events, Running, Tick
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.main.results.estimate import Estimate
from outlast._system import processes
from outlast._system.process_table import resident_memory
from outlast._system.quantities import format_duration, format_size
from outlast._system.text import printable

_DRAW_EVERY = 0.19  # seconds
_ERASE_BELOW, _NO_WRAP, _WRAP = "\x1b[J", "\x1b[?7l", "\x1b[?7h"
_DOWN, _SAVE_PLACE, _RESTORE_PLACE = "\x1bD", "\x1b7", "\x1b8"
_COLOURS = {"passed": "green", "failed": "red", "retrying": "yellow", "flaky": "yellow", "skipped": "yellow"}
_COUNTED_AS = {"crashed": "failed", "timeout": "failed", "quarantined": "skipped"}
_BAR = 20  # columns


class LiveDisplay:
    def __init__(
        self,
        reporter: pytest.TerminalReporter,
        stream: TextIO,
        estimate: Estimate,
        reports_of: Callable[[Attempt], list[pytest.TestReport]],
    ) -> None:
        self._reporter, self._stream = reporter, stream
        self._estimate, self._reports_of = estimate, reports_of
        self._counts: Counter[str] = Counter()
        self._retrying: set[Test] = set()
        self._unshown: list[Attempt] = []
        self._began, self._next_draw = time.monotonic(), 0.0
        self._columns = 0
        self._is_drawn = self._is_over = False
        self._pid = os.getpid()

    @contextlib.contextmanager
    def shown(self, events: Events) -> Iterator[None]:
        events.on(AttemptEnded, self._on_attempt)
        events.on(Tick, self._on_tick)
        with terminal.without_dots(self._reporter, self._erase):
            try:
                yield
            finally:
                self._is_over = True
                self._erase()

    def _on_attempt(self, event: AttemptEnded) -> None:
        attempt = event.attempt
        if event.final:
            self._retrying.discard(attempt.test)
            result = attempt.result or "failed"  # a retry that shows nothing leaves the failure standing
            self._counts[_COUNTED_AS.get(result, result)] += 1
        elif attempt.failed:
            self._retrying.add(attempt.test)
        if attempt.failed and attempt.number == 1 and not attempt.test.quarantined:
            self._unshown.append(attempt)

    def _on_tick(self, tick: Tick) -> None:
        now = time.monotonic()
        if self._is_over or (now < self._next_draw and not self._unshown):
            return
        self._next_draw, running = now + _DRAW_EVERY, tick.running()
        if any(each.is_at_a_prompt for each in running):
            self._erase()
            return
        with contextlib.suppress(OSError):  # the terminal has gone
            columns, rows = os.get_terminal_size(self._stream.fileno())
            if columns and self._columns not in (0, columns):
                terminal.set_width(self._reporter, columns)
            self._columns = columns
            unshown, self._unshown = self._unshown, []
            for attempt in unshown:
                self._show_failure(attempt)
            if processes.foreground_group(self._stream.fileno()) in (None, os.getpgrp()):
                self._draw(self._lines(running, columns or 80, rows or 24))

    def _show_failure(self, attempt: Attempt) -> None:
        reporter, nodeid = self._reporter, printable(attempt.test.item.nodeid)
        if reporter.config.option.tbstyle in ("no", "line"):
            reporter.write_line(f"FAILED {nodeid} - {printable(str(attempt.reason))}", red=True)
            return
        reporter.write_sep("_", f"FAILED {nodeid}", red=True, bold=True)
        for report in self._reports_of(attempt):
            if report.failed:
                terminal.write_traceback(reporter, report)

    def _draw(self, lines: Sequence[str]) -> None:
        # Room is made first, since a place that is saved does not move when the screen scrolls.
        room, block = _DOWN * len(lines) + f"\x1b[{len(lines)}A", "".join(f"\r\n{line}" for line in lines)
        self._stream.write(f"{_ERASE_BELOW}{room}{_SAVE_PLACE}{_NO_WRAP}{block}{_WRAP}{_RESTORE_PLACE}")
        self._stream.flush()
        self._is_drawn = True

    def _erase(self) -> None:
        if self._is_drawn and os.getpid() == self._pid:
            self._is_drawn, self._next_draw = False, 0.0
            with contextlib.suppress(OSError):
                self._stream.write(_ERASE_BELOW)
                self._stream.flush()

    # What the block says

    def _lines(self, running: Sequence[Running], columns: int, rows: int) -> list[str]:
        head = self._head(running, columns - 1)
        room = max(rows // 2 - len(head), 0)
        shown = running
        if len(running) > room:  # those that have run longest
            shown = sorted(running, key=lambda each: each.since)[: max(room - 1, 0)]
        lines = [worker_line(each, columns - 1) for each in sorted(shown, key=lambda each: each.slot)]
        if room and len(shown) < len(running):
            lines.append(f"  and {len(running) - len(shown)} more")
        return [*head, *lines]

    def _head(self, running: Sequence[Running], width: int) -> list[str]:
        """The progress and the counts: in one line, or in two where that would not fit."""
        estimate, stress = self._estimate, self._estimate.stress
        counts = {**self._counts, "retrying": len(self._retrying)}
        done = f"{estimate.done}/{estimate.tests}"
        if stress:
            counts = {"passed": stress.runs - stress.failures, "failed": stress.failures}
            done = estimate.progress()
        parts = {
            f"{counts.get(kind, 0)} {kind}": kind for kind in _COLOURS if counts.get(kind) or kind == "passed"
        }
        tally = ", ".join(
            terminal.coloured(self._reporter, text, **{_COLOURS[kind]: True}) for text, kind in parts.items()
        )
        elapsed = format_duration(int(time.monotonic() - self._began))
        progress = f"{done} in {elapsed}, {estimate.words(running)}"
        spare = width - len(f"{progress}: {', '.join(parts)}")
        if spare < 0:
            return [progress, tally]
        filled = _BAR * estimate.done // max(estimate.tests, 1)
        bar = f"[{'=' * filled:{_BAR}}] " if spare >= _BAR + 3 and not stress else ""
        return [f"{bar}{progress}: {tally}"]


def worker_line(running: Running, width: int) -> str:
    """A worker's name, time, memory and test. Where that is too long, the test loses its beginning."""
    seconds = max(time.monotonic() - running.since, 0)
    size = format_size(resident_memory(running.pid) + running.children_memory) if running.pid else ""
    what = printable(running.test.item.nodeid) if running.test else "collecting"
    if running.rank is not None:
        what += f" (rank {running.rank})"
    name = running.machine or f"gw{running.slot}"
    start = f"{format_duration(round(seconds, 1)):>6} {size:>7}  "
    if width >= 50:
        start = f"  {name:5}{start}"
    room = width - len(start)
    if _columns(what) > room:
        what = what[-room:]
        while what and _columns(what) > room - 3:
            what = what[1:]
        what = f"...{what}"
    return start + what


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)
