"""Looking for a step in a cell's metrics, after each of its turns in `soak`."""

from outlast._analysis import changes
from outlast._campaign.config.cells import Cell
from outlast._campaign.engine.engine import Engine
from outlast._campaign.events import ChangeFound
from outlast._campaign.state import steps
from outlast._ledger.campaign.rows import Change


class Watcher:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, engine.ledger
        # The search starts from the last step, so that each is found once.
        self._starts = {(each.cell, each.metric): each.attempt for each in engine.ledger.changes()}

    async def look(self, cell: Cell) -> list[Change]:
        """Save, announce and return the new steps in the cell's metrics."""
        if not cell.spec.metrics:
            return []
        engine = self._engine
        turns = steps.latest_turns(cell, engine.ledger, engine.fingerprints, engine.loader.readings)
        names = turns[-1].medians if turns else {}
        found = list(filter(None, [await self._step(cell, name, turns) for name in names]))
        for change in found:
            self._starts[cell.id, change.metric] = change.attempt
            self._ledger.save(change)
            words = steps.describe(cell, change)
            engine.emit(ChangeFound(cell, change, words, steps.is_for_the_worse(cell, change)))
        return found

    async def _step(self, cell: Cell, name: str, turns: list[steps.Turn]) -> Change | None:
        metric, start = cell.spec.metric(name), self._starts.get((cell.id, name), 0)
        turns = [turn for turn in turns if turn.first.id >= start and name in turn.medians]
        values = [turn.medians[name] for turn in turns]
        if metric is None or (step := changes.first_step(values, metric.matters)) is None:
            return None
        before, first = turns[step.first - 1].first, turns[step.first].first
        where = (first.fingerprint, before.revision, first.revision, first.id, first.started)
        return Change(self._ledger.next_id("changes"), cell.id, name, *where, step.old, step.new)
