"""What a runner says: one plain line per result. `terminal.py` adds colour and a progress bar."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO, TypeVar

from outlast._campaign import events
from outlast._campaign.config.cells import Cell
from outlast._campaign.state.cell_state import is_expected
from outlast._campaign.state.peers import slow_nodes
from outlast._campaign.state.status import CellStatus
from outlast._campaign.words import describe_job, measure
from outlast._ledger.campaign.rows import Attempt, Stage, commit_of
from outlast._system.quantities import format_duration
from outlast._system.text import printable

MOST_METRICS = 12  # on one line; a benchmark tool's file may give hundreds
_MOST_SLOW = 20

T = TypeVar("T")


def describe_stage(attempt: Attempt, cell: Cell, repeats: int) -> str:
    """What sets an attempt apart from its cell's others."""
    words = []
    if attempt.stage != Stage.RUN:
        words.append("list" if cell.is_lister and attempt.stage == Stage.BUILD else attempt.stage)
    if not attempt.repeat:
        words.append("warm-up")
    elif attempt.stage == Stage.RUN and (attempt.repeat > repeats or cell.spec.precision or attempt.trial):
        words.append(f"repeat {attempt.repeat}")
    elif attempt.stage == Stage.RUN and repeats > 1:
        words.append(f"repeat {attempt.repeat}/{repeats}")
    if attempt.stage == Stage.RUN and len(cell.spec.ladder) > 1:
        words.append(f"rung {attempt.rung}/{len(cell.spec.ladder)}")
    if attempt.round:
        words.append(f"round {attempt.round}")
    if commit := commit_of(attempt.revision):
        words.append(f"{'trying' if attempt.trial else 'at'} {commit[:10]}")
    return ", ".join(words)


def _result(attempt: Attempt, cell: Cell, repeats: int) -> str:
    notes = [describe_stage(attempt, cell, repeats), describe_job(attempt), attempt.reason]
    if cell.expected and not attempt.trial and is_expected(cell, attempt):
        notes.append(f"expected ({cell.expected.reason})")
    values = [f"{name} {measure(value, cell.spec.unit(name))}" for name, value in attempt.values.items()]
    notes += values[:MOST_METRICS]
    if len(values) > MOST_METRICS:
        notes.append(f"and {len(values) - MOST_METRICS} more")
    seconds = "" if attempt.seconds is None else format_duration(attempt.seconds)
    return "  ".join([f"{attempt.outcome:9} {seconds:>6}", cell.id, *filter(None, notes)])


class Console:
    def handle(self, event: events.Event) -> None:
        match event:
            case events.ResultCommitted(attempt, cell, repeats):
                self.say(_result(attempt, cell, repeats), attempt.outcome)
            case events.AttemptStarted(attempt, adopted=True):
                self._tell("adopted", attempt.cell, describe_job(attempt))
            case events.AttemptQueued(attempt):
                self._tell("queued", attempt.cell, describe_job(attempt))
            case events.TurnBlocked(cell, revision, cause):
                commit = commit_of(revision)
                self._tell("blocked", cell.id, commit and f"at {commit[:10]}", cause)
            case events.CommitJudged(cell, commit, verdict, why):
                self._tell(verdict, cell.id, f"at {commit[:10]}", why)
            case events.ChangeFound(cell, _, words):
                self._tell("changed", cell.id, words)
            case events.Noted(message):
                self.say(message)
            case events.Warned(message):
                self.warn(message)

    def say(self, line: str, style: str = "") -> None:
        """Print a line. A terminal gives its first word the colour of `style`."""
        self._write(sys.stdout, printable(line))

    def say_whole(self, line: str, style: str = "") -> None:
        """Print a row of a table, which no terminal is to fold between its fields."""
        print(line)

    def warn(self, message: str) -> None:
        self._write(sys.stderr, f"warning: {printable(message)}")

    def table(self, cells: Sequence[CellStatus]) -> bool:
        """Show the cells in a table, and return whether it did. Only a terminal does, and only a short one."""
        return False

    def slow_nodes(self, cells: Sequence[CellStatus]) -> None:
        for slow in self.first_of(slow_nodes(cells), _MOST_SLOW, "report"):
            self.say(f"{'slow':8}  {slow.status.cell.id}  {slow.words}", "worse")

    def first_of(self, items: Sequence[T], most: int, command: str) -> Iterator[T]:
        """Yields the first few items, and then says that this command lists the rest."""
        yield from items[:most]
        if len(items) > most:
            self.say(f"and {len(items) - most} more, which `outlast {command}` lists")

    async def animate(self) -> None:
        """Keep a progress bar moving, where there is one."""

    def close(self) -> None:
        """Take the progress bar away. Lines may still follow."""

    def _tell(self, word: str, *fields: str | None) -> None:
        self.say("  ".join([f"{word:16}", *filter(None, fields)]), word)

    def _write(self, stream: TextIO, line: str) -> None:
        with ignoring_write_errors(stream):
            stream.write(f"{line}\n")
            stream.flush()


@contextlib.contextmanager
def ignoring_write_errors(stream: TextIO) -> Iterator[None]:
    """Silence a stream that nobody reads any more. The campaign goes on, since the ledger has the results."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
