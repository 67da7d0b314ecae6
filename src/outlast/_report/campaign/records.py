"""A campaign as rows for data frames: `outlast.load().records()`."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell, axes_of
from outlast._campaign.config.metrics import BUILT_IN
from outlast._campaign.state.loading import latest_set
from outlast._campaign.state.status import Status, metric_names, usage_json
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Stage, commit_of
from outlast._ledger.database import LedgerError
from outlast._system.errors import BadInput

Row = dict[str, Any]

_SEEN_BY_POLARS = 100  # rows, from which it takes each column's type


def read(file: str | os.PathLike[str], state: str | os.PathLike[str] | None) -> list[Row]:
    try:
        campaign = Campaign(Path(file), None if state is None else Path(state))
        if state is not None and not campaign.folder.ledger.exists():
            raise BadInput(f"{campaign.folder.root} holds no campaign's ledger")
        with contextlib.closing(Reader.open(campaign.folder.ledger)) as ledger:
            return _filled_rows_first(_rows(Status(campaign, ledger)))
    except (BadInput, LedgerError) as error:
        raise ValueError(str(error)) from None


def _rows(status: Status) -> list[Row]:
    cells = {cell.id: cell for cell in status.campaign.cells if cell.spec.run}
    runs = [
        (cell, attempt, attempt.values)
        for attempt in status.attempts()
        if (cell := cells.get(attempt.cell))
        and _is_repeat(attempt)
        and status.fingerprints.is_current(cell, attempt)
    ]
    latest = {attempt.id for each in status.cells for attempt in latest_set(status.ledger, each.stored)}
    machines = status.ledger.machines()
    axes = _axes(cells.values())
    jobs = (list(own) for _, own in groupby(status.cells, key=lambda each: each.cell.job))
    declared = [name for own in jobs for name in metric_names(own)]
    metrics = dict.fromkeys([*declared, *(name for _, _, values in runs for name in values)])
    # A declared built-in metric is the same number, and needs no second column.
    for name in BUILT_IN:
        specs = (job.metrics[name] for job in status.campaign.spec.jobs.values() if name in job.metrics)
        if not any(metric.pattern or metric.file for metric in specs):
            metrics.pop(name, None)
    rows = []
    for cell, attempt, values in runs:
        own = {
            "outcome": attempt.outcome,
            "reason": attempt.reason,
            "commit": commit_of(attempt.revision),
            "repeat": attempt.repeat,
            "round": attempt.round,
            "latest": attempt.id in latest,
            "attempt": attempt.id,
            "started": datetime.fromtimestamp(attempt.started, UTC),
            "wall_time": attempt.seconds,
            **usage_json(attempt, machines),
        }
        row = {axis: _typed(cell, axis, kind) for axis, kind in axes.items()}
        _add(row, {name: values.get(name) for name in metrics}, "metric.")
        _add(row, {"cell": cell.id, "job": cell.job}, "outlast.")
        _add(row, own, "outlast.")
        rows.append(row)
    return rows


def _is_repeat(attempt: Attempt) -> bool:
    ended = attempt.outcome not in ("running", "cancelled")
    return ended and attempt.counts and attempt.stage == Stage.RUN and attempt.repeat > 0


def _axes(cells: Iterable[Cell]) -> dict[str, type]:
    """Chooses one type for each axis: that of its values, or text where that would lose something."""
    axes: dict[str, type] = {}
    for axis, values in axes_of(cells).items():
        kinds = set(map(type, values.values()))
        kind = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else str
        huge = any(isinstance(each, int) and abs(each) >= 2**63 for each in values.values())
        axes[axis] = str if huge or len(set(values.values())) < len(values) else kind  # as with 3.1 and 3.10
    return axes


def _typed(cell: Cell, axis: str, kind: type) -> Any:
    value = cell.params.get(axis)
    return value and (value.text if kind is str else kind(value.plain))


def _add(row: Row, fields: Row, prefix: str) -> None:
    """Adds fields to a row. One whose name the user has taken gets `prefix`, as in the CSV."""
    for name, value in fields.items():
        while name in row:
            name = prefix + name
        row[name] = value


def _filled_rows_first(rows: Sequence[Row]) -> list[Row]:
    """Moves up a row for each column that starts empty, since Polars refuses such a column."""
    columns = rows[0] if rows else {}
    firsts = {next((index for index, row in enumerate(rows) if row[name] is not None), 0) for name in columns}
    if max(firsts, default=0) < _SEEN_BY_POLARS:
        return list(rows)
    return [rows[index] for index in sorted(firsts)] + [
        row for index, row in enumerate(rows) if index not in firsts
    ]
