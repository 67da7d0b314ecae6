"""The console on a terminal: coloured results above a progress bar and the running cells."""

import asyncio
import re
import sys
import time
from collections.abc import Sequence

import rich.console
from rich import box
from rich.cells import cell_len
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from outlast._campaign import events
from outlast._campaign.config.cells import Cell, axes_of
from outlast._campaign.state.status import CellStatus, has_spread, metric_names
from outlast._campaign.ui.console import MOST_METRICS, Console, describe_stage, ignoring_write_errors
from outlast._campaign.waiting import at_most
from outlast._campaign.words import SPREAD, describe_job, measure
from outlast._ledger.campaign.rows import Attempt, Stage
from outlast._system.grouping import grouped_by
from outlast._system.quantities import format_duration
from outlast._system.text import printable

_STYLES = {
    **dict.fromkeys(("passed", "good", "better"), "green"),
    **dict.fromkeys(("failed", "timeout", "lost", "bad", "worse"), "red"),
    **dict.fromkeys(("blocked", "cancelled", "untestable", "warning", "changed", "unsure"), "yellow"),
    "spent": "bold red",
    "running": "cyan",
    "pending": "dim",
    "skipped": "dim",
}
_MOST_RUNNING = 8
_MOST_ROWS = 200
_QUICKEST_FRAME = 0.1
_SLOWEST_FRAME = 2.0


class _Quiet(rich.console.Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rather than exit


class Terminal(Console):
    def __init__(self) -> None:
        self._rich = _Quiet(highlight=False)
        self._live: Live | None = None
        self._lines: list[Text] = []
        self._changed = asyncio.Event()
        self._animated = False
        self._running: dict[int, tuple[Attempt, Cell]] = {}
        self._begin()

    def _begin(self) -> None:
        self._started = time.monotonic()
        self._attempts_left: dict[str, int] = {}  # by fingerprint
        self._cells = self._attempts_made = self._failures = 0

    def say(self, line: str, style: str = "") -> None:
        self.say_whole(_fold(printable(line), self._rich.width), style)

    def say_whole(self, line: str, style: str = "") -> None:
        text = Text(line)
        text.stylize(_STYLES.get(style, ""), 0, len(line.partition(" ")[0]))
        self._lines.append(text)
        self._changed.set()
        if not self._animated:
            self._draw()

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}", "warning")

    def handle(self, event: events.Event) -> None:
        match event:
            case events.SweepBegan(attempts):
                if not self._attempts_left:
                    self._begin()
                self._cells += len(attempts)
                self._attempts_left |= attempts
            case events.CellEnded(fingerprint):
                self._attempts_left.pop(fingerprint, None)
            case events.AttemptStarted(attempt, cell):
                self._running[attempt.id] = (attempt, cell)
                self._changed.set()
            case events.AttemptQueued():
                self._changed.set()
                return  # the frame shows it
            case events.AttemptEnded(attempt):
                del self._running[attempt.id]
            case events.ResultCommitted(attempt):
                self._failures += attempt.final
                self._attempts_made += attempt.stage != Stage.CLEANUP
                if attempt.outcome == "passed" and self._attempts_left.get(attempt.fingerprint):
                    self._attempts_left[attempt.fingerprint] -= 1
        super().handle(event)

    async def animate(self) -> None:
        """Draws when something has changed, and seldom otherwise: a waiting runner should cost nothing."""
        self._animated = True
        try:
            while True:
                self._changed.clear()
                self._draw()
                await asyncio.sleep(_QUICKEST_FRAME)
                await at_most(_SLOWEST_FRAME - _QUICKEST_FRAME, self._changed)
        finally:
            self._animated = False

    def _draw(self) -> None:
        lines, self._lines = self._lines, []
        with ignoring_write_errors(sys.stdout):
            if self._animated and (self._running or self._attempts_left):
                if self._live is None:
                    self._live = Live(
                        console=self._rich, auto_refresh=False, transient=True, redirect_stdout=False
                    )
                    self._live.start()
                    self._rich.show_cursor(True)  # it would stay hidden after Ctrl-Z or SIGKILL
                self._live.update(self._frame(), refresh=True)
            elif self._live is not None:
                live, self._live = self._live, None
                live.stop()
            if lines:
                self._rich.print(Text("\n").join(lines), soft_wrap=True)

    def close(self) -> None:
        self._animated = False
        self._draw()

    def table(self, cells: Sequence[CellStatus]) -> bool:
        if len(cells) > _MOST_ROWS:
            return False
        by_job = grouped_by(cells, lambda status: status.cell.job)
        if any(len(metric_names(statuses)) > MOST_METRICS for statuses in by_job.values()):
            return False
        self._draw()
        with ignoring_write_errors(sys.stdout):
            for job, statuses in by_job.items():
                self._rich.line()
                self._rich.print(_job_table(job, statuses))
            if has_spread(cells):
                self._rich.print(Text(f"\n{SPREAD}", "dim"))
            self._rich.line()
        return True

    def _frame(self) -> rich.console.Group:
        rows = []
        for attempt, cell in list(self._running.values())[:_MOST_RUNNING]:
            age = format_duration(max(0, int(time.time() - attempt.started)))
            parts = (cell.id, describe_job(attempt), describe_stage(attempt, cell, cell.spec.repeats))
            state = "queued" if attempt.waiting else "running"
            rest = printable("  ".join(filter(None, parts)))
            start = (f"{state:9}", "cyan")
            rows.append(Text.assemble(start, f" {age:>6}  {rest}", no_wrap=True, overflow="ellipsis"))
        if (more := len(self._running) - len(rows)) > 0:
            rows.append(Text(f"{'':18}and {more} more", "dim"))
        return rich.console.Group(self._header(), *rows)

    def _header(self) -> Table:
        elapsed, made = time.monotonic() - self._started, self._attempts_made
        notes = [f"{self._failures} failed"] if self._failures else []
        notes.append(format_duration(int(elapsed)))
        header = Table.grid(padding=(0, 1))
        if self._cells:
            to_go = sum(self._attempts_left.values())
            notes.append(f"ETA {format_duration(max(1, round(elapsed / made * to_go))) if made else '?'}")
            bar = ProgressBar(made + to_go or 1, made, width=min(40, self._rich.width // 3))
            ended = self._cells - len(self._attempts_left)
            header.add_row(bar, f"{ended}/{self._cells} cells, {', '.join(notes)}")
        else:
            header.add_row(f"{made} attempts, {', '.join(notes)}")
        return header


def _fold(line: str, width: int) -> str:
    """Break a long line between its fields, which two spaces part, so that no number or path is split."""
    first, *fields = re.split(r"(?<=\S)  (?=\S)", line)
    rows = [first]
    for field in fields:
        if cell_len(joined := f"{rows[-1]}  {field}") <= width:
            rows[-1] = joined
        else:
            rows.append(f"{'':18}{field}")
    return "\n".join(rows)


def _job_table(job: str, statuses: list[CellStatus]) -> Table:
    axes = axes_of(status.cell for status in statuses)
    spec, metrics = statuses[0].cell.spec, metric_names(statuses)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(Text(job), min_width=7)
    for axis in axes:
        table.add_column(Text(axis), overflow="fold")
    for name in metrics:
        unit = f" ({spec.unit(name)})" if spec.unit(name) else ""
        table.add_column(Text(printable(name + unit)), justify="right", overflow="fold")
    counts = [max((len(each.samples) for each in status.metrics.values()), default=0) for status in statuses]
    if repeated := max(counts) > 1:
        table.add_column("n", justify="right")
    notes = [status.note for status in statuses]
    if any(notes):
        table.add_column(overflow="fold")
    for status, count, note in zip(statuses, counts, notes, strict=True):
        texts = status.cell.texts
        measured = {name: measure(each.median, "", each.cv) for name, each in status.metrics.items()}
        row = [texts.get(axis, "") for axis in axes] + [measured.get(name, "-") for name in metrics]
        if repeated:
            row.append(str(count))
        if any(notes):
            row.append(note)
        table.add_row(Text(status.state, _STYLES[status.state]), *(Text(printable(text)) for text in row))
    return table
