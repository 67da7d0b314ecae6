"""Writes a long history into a campaign's ledger, faster than running it would."""

import contextlib
import json
import time
from pathlib import Path

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.state.cell_state import count_pass
from outlast._ledger.campaign.rows import Attempt, CellRow, CellState
from outlast._ledger.campaign.writer import Writer


def fill(file: Path, rounds: int) -> None:
    """Every cell passes once in each round. With a `[source]`, every tenth has a new, made-up commit."""
    campaign = Campaign(file)
    fingerprints = Fingerprints(campaign, Inputs(campaign).read())
    campaign.folder.root.mkdir(exist_ok=True)
    with contextlib.closing(Writer.open(campaign.folder.ledger)) as ledger:
        sweep = ledger.begin_sweep("soak", file.name)
        for round in range(1, rounds + 1):
            revision = f"{round // 10:040x}" if campaign.spec.source else ""
            for cell in campaign.cells:
                definition, keys = fingerprints.definition(cell)
                ledger.define(definition, keys)
                state = CellState(fingerprints.of(cell, revision), cell.id, revision)
                place = (cell.id, state.fingerprint, definition, revision, sweep, round, False)
                attempt = Attempt(ledger.next_id("attempts"), *place, "run", 1, 1, "local", time.time())
                values = dict.fromkeys(cell.spec.metrics, 1.5)
                attempt.outcome, attempt.seconds, attempt.metrics = "passed", 1.0, json.dumps(values)
                count_pass(state, attempt)
                row = CellRow(cell.id, cell.job, json.dumps(cell.plain_params), revision, round)
                ledger.save(attempt, state, row)
            if round % 500 == 0 or round == rounds:
                ledger.commit()
