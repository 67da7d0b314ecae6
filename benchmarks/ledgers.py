"""Writes a long history into a campaign's ledger, faster than running it would."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.state.cell_state import count_pass
from outlast._ledger.campaign.rows import Attempt, CellRow, CellState
from outlast._ledger.campaign.writer import Writer


def fill_repeats(file: Path, value: Callable[[Cell], float]) -> None:
    """Every cell passes all its repeats, in turns."""
    campaign = Campaign(file)
    campaign.folder.root.mkdir(exist_ok=True)
    with contextlib.closing(Writer.open(campaign.folder.ledger)) as ledger:
        fingerprints = Fingerprints(campaign, Inputs(campaign).read(), ledger)
        sweep = ledger.begin_sweep("run", file.name)
        states = {cell: CellState(fingerprints.of(cell, ""), cell.id, "") for cell in campaign.cells}
        for repeat in range(1, campaign.cells[0].spec.repeats + 1):
            for cell, state in states.items():
                definition, keys = fingerprints.definition(cell)
                ledger.define(definition, keys)
                place = (cell.id, state.fingerprint, definition, "", sweep, None, False)
                attempt = Attempt(ledger.next_id("attempts"), *place, "run", repeat, 1, "local", time.time())
                attempt.outcome, attempt.seconds = "passed", 1.0
                attempt.metrics = json.dumps({name: value(cell) for name in cell.spec.metrics})
                state.judging = fingerprints.judging(cell)
                count_pass(state, attempt)
                ledger.save(attempt, state)
        ledger.commit()


def fill(file: Path, rounds: int) -> None:
    """Every cell passes once in each round. With a `[source]`, every tenth has a new, made-up commit."""
    campaign = Campaign(file)
    campaign.folder.root.mkdir(exist_ok=True)
    with contextlib.closing(Writer.open(campaign.folder.ledger)) as ledger:
        fingerprints = Fingerprints(campaign, Inputs(campaign).read(), ledger)
        sweep = ledger.begin_sweep("soak", file.name)
        for round in range(1, rounds + 1):
            revision = f"{round // 10:040x}" if campaign.spec.source else ""
            for cell in campaign.cells:
                definition, keys = fingerprints.definition(cell)
                ledger.define(definition, keys)
                state = CellState(fingerprints.of(cell, revision), cell.id, revision)
                state.judging = fingerprints.judging(cell)
                place = (cell.id, state.fingerprint, definition, revision, sweep, round, False)
                attempt = Attempt(ledger.next_id("attempts"), *place, "run", 1, 1, "local", time.time())
                values = dict.fromkeys(cell.spec.metrics, 1.5)
                attempt.outcome, attempt.seconds, attempt.metrics = "passed", 1.0, json.dumps(values)
                count_pass(state, attempt)
                row = CellRow(cell.id, cell.job, json.dumps(cell.plain_params), revision, round)
                ledger.save(attempt, state, row)
            if round % 500 == 0 or round == rounds:
                ledger.commit()
