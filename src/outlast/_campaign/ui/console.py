"""What a runner says: one plain line per result. `terminal.py` adds colour and a progress bar."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

import msgspec

from outlast._campaign.config.cells import Cell
from outlast._campaign.state.words import describe_job, measure, printable
from outlast._ledger.campaign.rows import Attempt, Stage, commit_of
from outlast._system.quantities import format_duration

if TYPE_CHECKING:
    from outlast._campaign.engine.work import Work
    from outlast._campaign.state.status import CellStatus


def describe_stage(attempt: Attempt, cell: Cell, repeats: int) -> str:
    """What sets an attempt apart from its cell's others."""
    words = [] if attempt.stage == Stage.RUN else [attempt.stage]
    if attempt.stage == Stage.RUN and repeats > 1:
        words.append(f"repeat {attempt.repeat}/{repeats}")
    if attempt.stage == Stage.RUN and len(cell.spec.ladder) > 1:
        words.append(f"rung {attempt.rung}/{len(cell.spec.ladder)}")
    if attempt.round:
        words.append(f"round {attempt.round}")
    if commit := commit_of(attempt.revision):
        words.append(f"{'trying' if attempt.trial else 'at'} {commit[:10]}")
    return ", ".join(words)


class Console:
    def say(self, line: str, style: str = "") -> None:
        """`style` is for the first word, on a terminal."""
        self._write(sys.stdout, printable(line))

    def warn(self, message: str) -> None:
        self._write(sys.stderr, f"warning: {printable(message)}")

    def result(self, attempt: Attempt, cell: Cell, repeats: int) -> None:
        notes = [describe_stage(attempt, cell, repeats), describe_job(attempt), attempt.reason]
        for name, value in msgspec.json.decode(attempt.metrics).items() if attempt.metrics else ():
            notes.append(f"{name} {measure(value, cell.spec.metrics[name].unit)}")
        seconds = "" if attempt.seconds is None else format_duration(attempt.seconds)
        line = "  ".join([f"{attempt.outcome:9} {seconds:>6}", cell.id, *filter(None, notes)])
        self.say(line, attempt.outcome)

    def queued(self, attempt: Attempt, how: str) -> None:
        self.say(f"{how:16}  {attempt.cell}  {describe_job(attempt)}")

    def table(self, cells: Sequence["CellStatus"]) -> bool:
        """Returns whether it showed one: only a terminal does, and only if the table is short."""
        return False

    # For the progress bar

    def expect(self, works: Iterable["Work"]) -> None:
        pass

    def ended(self, work: "Work") -> None:
        pass

    @contextlib.contextmanager
    def running(self, attempt: Attempt, cell: Cell) -> Iterator[None]:
        yield

    async def animate(self) -> None:
        pass

    def close(self) -> None:
        """Take the progress bar away. Lines may still follow."""

    def _write(self, stream: TextIO, line: str) -> None:
        with ignoring_write_errors(stream):
            stream.write(f"{line}\n")
            stream.flush()


@contextlib.contextmanager
def ignoring_write_errors(stream: TextIO) -> Iterator[None]:
    """A campaign goes on when nobody reads its output any more: the ledger has the results."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
