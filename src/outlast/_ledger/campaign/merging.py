"""Copying several ledgers of one campaign into a new one, so that a report can read them together."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from outlast._ledger.campaign import rows
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.writer import Row, Writer

Origin = tuple[int, int]  # which of the ledgers a row is from, and its id there


def merge(paths: Sequence[Path], into: Path) -> dict[int, Origin]:
    """Returns where each attempt is from. Attempts and sweeps are numbered anew, in the order of their starts."""
    with contextlib.ExitStack() as opened:
        sources = [opened.enter_context(contextlib.closing(Reader.open(path))) for path in paths]
        merged = opened.enter_context(contextlib.closing(Writer.open(into)))
        # In this order, so that whatever a row refers to is there, though a sweep may be writing meanwhile.
        states = [source.table(rows.CellState) for source in sources]
        changes = [source.table(rows.Change) for source in sources]
        tests = [source.table(rows.TestResults) for source in sources]
        attempts = [list(source.attempts()) for source in sources]
        sweeps = [source.sweeps() for source in sources]
        attempt_ids, sweep_ids = _renumber(attempts), _renumber(sweeps)
        latest: dict[str, int] = {}  # by cell: its last attempt in any ledger
        standing: dict[str, rows.CellState] = {}
        for place, source in enumerate(sources):
            copies: list[Row] = [replace(each, id=sweep_ids[place, each.id]) for each in sweeps[place]]
            own_latest = {}
            for each in attempts[place]:
                copies.append(
                    replace(each, id=attempt_ids[place, each.id], sweep=sweep_ids[place, each.sweep])
                )
                if each.counts:
                    own_latest[each.cell] = attempt_ids[place, each.id]
            for row in source.cells().values():
                if own_latest.get(row.id, 0) >= latest.get(row.id, 0):
                    latest[row.id] = own_latest.get(row.id, 0)
                    copies.append(row)
            for state in states[place]:
                state.attempt = state.attempt and attempt_ids[place, state.attempt]
                standing[state.fingerprint] = max(standing.get(state.fingerprint, state), state, key=_weight)
            copies += [replace(each, id=attempt_ids[place, each.id]) for each in tests[place]]
            for change in changes[place]:
                copies.append(
                    replace(change, id=merged.next_id("changes"), attempt=attempt_ids[place, change.attempt])
                )
            copies += [replace(each, id=merged.next_id("bisections")) for each in source.bisections()]
            copies += [
                replace(each, id=merged.next_id("first_definitions")) for each in source.first_definitions()
            ]
            for kind in (rows.Definition, rows.Machine, rows.Listing, rows.Place, rows.RunBits):
                copies += source.table(kind)
            merged.save(*copies)
        merged.save(*standing.values())
        merged.commit()
    return {number: origin for origin, number in attempt_ids.items()}


def _renumber(tables: Sequence[Sequence[rows.Attempt | rows.SweepRow]]) -> dict[Origin, int]:
    """New ids by time, which keep each ledger's own order even if its clock was put back."""
    keys = []
    for place, table in enumerate(tables):
        time = 0.0
        for row in table:
            time = max(time, row.started)
            keys.append((time, place, row.id))
    return {(place, old): new for new, (_, place, old) in enumerate(sorted(keys), 1)}


def _weight(state: rows.CellState) -> tuple[bool, int, int]:
    """Of two states of one cell, a failure stands, however the cell fared elsewhere; or else the fuller and newer."""
    return bool(state.reason), state.passes, state.attempt or 0
