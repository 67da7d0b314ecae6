"""Cells' states from the ledger, judged again where the keys that judge them have changed since."""

from collections.abc import Iterable, Iterator, Sequence

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.config.needs import needed_by
from outlast._campaign.state import cell_state
from outlast._campaign.state.readings import Readings
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, CellState, Fault

States = dict[Cell, CellState]


def latest_set(ledger: Reader, state: CellState) -> list[Attempt]:
    """The runs that the state's samples come from, in the order of their repeats."""
    if not state.runs:
        return []
    found: dict[int, Attempt] = {}
    for attempt in ledger.latest_attempts(state.cell, state.fingerprint):
        if attempt.is_sample and attempt.repeat <= state.runs:
            found.setdefault(attempt.repeat, attempt)
            if len(found) == state.runs:
                break
    return [found[repeat] for repeat in sorted(found)]


class Loader:
    def __init__(self, campaign: Campaign, ledger: Reader) -> None:
        self.campaign, self.ledger = campaign, ledger
        self.readings = Readings(campaign, ledger)
        self.changed: set[str] = set()  # fingerprints; the ledger still has their old states
        self.judged_again: set[str] = set()  # those of them whose verdict was made anew
        self.rejected: set[str] = set()  # those of them that have failed by it

    def load(self, scope: Scope, cells: Sequence[Cell], lost: Iterable[Attempt] = ()) -> States:
        """Each cell's state, as the next runner will find it once it has counted the `lost` attempts."""
        return self.judge(scope, self.stored(scope, cells, lost))

    def stored(self, scope: Scope, cells: Sequence[Cell], lost: Iterable[Attempt] = ()) -> States:
        fingerprints = [scope.fingerprint(cell) for cell in cells]
        known = self.ledger.cell_states(fingerprints)
        for attempt in lost:
            if attempt.fingerprint in known:
                cell_state.count_lost(known[attempt.fingerprint], attempt)
        return {
            cell: known.get(fingerprint) or CellState(fingerprint, cell.id, scope.revision)
            for cell, fingerprint in zip(cells, fingerprints, strict=True)
        }

    def runs_to_judge(self, scope: Scope, states: States) -> Iterator[tuple[Cell, Attempt]]:
        for cell, state in states.items():
            if _may_be_misread(cell, state) or _is_outdated(scope, cell, state):
                yield from ((cell, attempt) for attempt in latest_set(self.ledger, state))

    def judge(self, scope: Scope, states: States) -> States:
        for cell, state in states.items():
            doubted = _may_be_misread(cell, state)
            if doubted:
                self.changed.add(state.fingerprint)
            if _is_outdated(scope, cell, state) or (doubted and self._reads_otherwise(cell, state)):
                self._judge_again(cell, state, bounded=not scope.trial)
                self.changed.add(state.fingerprint)
                self.judged_again.add(state.fingerprint)
            cell_state.set_judging(state, scope.fingerprints.judging(cell))
        self._undo_stale_skips(states)
        return states

    def _undo_stale_skips(self, states: States) -> None:
        """Have a cell run after all, if it was skipped for the sake of a need that is no longer so."""
        skipped = {cell for cell, state in states.items() if cell_state.is_skipped_for_need(cell, state)}
        for cell in self.campaign.with_needs(skipped):
            is_known = cell in skipped and all(need in states for need in needed_by(cell))
            if is_known and not cell_state.skipping_need(cell, states):
                cell_state.forget_passes(states[cell])
                self.changed.add(states[cell].fingerprint)

    def _reads_otherwise(self, cell: Cell, state: CellState) -> bool:
        """Whether one of its runs now passes where it failed, fails where it passed, or has other values."""
        for run in latest_set(self.ledger, state):
            reading = self.readings.of(cell, run, thorough=True)
            if run.fault == Fault.OUTPUT:
                if reading is None or not reading[0]:
                    return True
            elif run.fault != Fault.UNREAD and reading != (None, run.values):
                return True
        return False

    def _judge_again(self, cell: Cell, state: CellState, bounded: bool) -> None:
        runs, readings = latest_set(self.ledger, state), []
        for attempt in runs:
            if (reading := self.readings.of(cell, attempt, thorough=True)) is None:
                break
            readings.append(reading)
            if reading[0]:
                break
        if cell_state.judge_again(cell.spec, state, runs, readings, bounded=bounded):
            self.rejected.add(state.fingerprint)


def _may_be_misread(cell: Cell, state: CellState) -> bool:
    job = cell.spec
    is_at_risk = state.reread and state.runs
    return bool(is_at_risk and (job.reject or state.reason or job.minds_every_match or job.names_benchmarks))


def _is_outdated(scope: Scope, cell: Cell, state: CellState) -> bool:
    if not state.runs or state.judging == scope.fingerprints.judging(cell):
        return False
    return state.judging != scope.fingerprints.definition(cell)[0]
