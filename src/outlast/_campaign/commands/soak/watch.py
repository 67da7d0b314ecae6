"""Looking for a step in a cell's metrics, or a move on its ladder, after each of its turns in `soak`."""

from outlast._analysis import changes
from outlast._analysis.intervals import FEWEST
from outlast._campaign.config.cells import Cell
from outlast._campaign.engine.engine import Engine
from outlast._campaign.events import ChangeFound
from outlast._campaign.state import steps
from outlast._campaign.state.step_words import announce_step
from outlast._campaign.state.symptoms import symptom_of
from outlast._ledger.campaign.rows import Change


class Watcher:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, engine.ledger
        # The search starts from the last step, so that each is found once.
        self._starts = {(each.cell, each.metric): each.attempt for each in engine.ledger.changes()}

    async def look(self, cell: Cell) -> list[Change]:
        """Save, announce and return the new steps in the cell's metrics."""
        if not cell.spec.metrics and not cell.spec.rung_metric:
            return []
        engine = self._engine
        turns = steps.latest_turns(cell, engine.loader, engine.fingerprints)
        if not turns:
            return []
        alike = [turn for turn in turns if turn.rung == turns[-1].rung]  # the rungs do different work
        found = list(filter(None, [self._step(cell, name, alike) for name in turns[-1].medians]))
        if (name := cell.spec.rung_metric) and (moved := self._move_on_ladder(cell, name, turns)):
            found.append(moved)
        for change in found:
            self._starts[cell.id, change.metric] = change.attempt
            self._ledger.save(change)
            symptom = symptom_of(cell, change)
            engine.emit(ChangeFound(cell, change, announce_step(symptom), symptom.is_worse))
        return found

    def _move_on_ladder(self, cell: Cell, name: str, turns: list[steps.Turn]) -> Change | None:
        """The first change of rung. A climb must last, or a cell near its timeout would be news at every turn."""
        turns = [turn for turn in turns if turn.first.id >= self._starts.get((cell.id, name), 0)]
        rungs = [turn.rung for turn in turns]
        for index in range(1, len(turns)):
            lasting = rungs[index : index + FEWEST]
            if rungs[index] > rungs[0] or (len(lasting) == FEWEST and max(lasting) < rungs[0]):
                return self._change(cell, name, turns[index - 1 : index + 1], rungs[0], rungs[index])
        return None

    def _step(self, cell: Cell, name: str, turns: list[steps.Turn]) -> Change | None:
        metric, start = cell.spec.metric(name), self._starts.get((cell.id, name), 0)
        turns = [turn for turn in turns if turn.first.id >= start and name in turn.medians]
        values = [turn.medians[name] for turn in turns]
        if metric is None or (step := changes.first_step(values, metric.matters)) is None:
            return None
        return self._change(cell, name, turns[step.first - 1 : step.first + 1], step.old, step.new)

    def _change(self, cell: Cell, name: str, around: list[steps.Turn], old: float, new: float) -> Change:
        before, first = (turn.first for turn in around)
        return Change(
            id=self._ledger.next_id("changes"),
            cell=cell.id,
            metric=name,
            fingerprint=first.fingerprint,
            before=before.revision,
            since=first.revision,
            attempt=first.id,
            started=first.started,
            old=old,
            new=new,
        )
