"""Cells' states from the ledger, judged again where the keys that judge them have changed since."""

from collections.abc import Iterable, Iterator, Sequence

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.state import bounds, cell_state
from outlast._campaign.state.readings import Readings
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, CellState, Stage


def latest_set(ledger: Reader, state: CellState) -> list[Attempt]:
    """The runs that its samples come from, by repeat."""
    found: dict[int, Attempt] = {}
    for attempt in ledger.latest_attempts(state.cell, state.fingerprint) if state.runs else ():
        if attempt.is_sample and attempt.repeat <= state.runs:
            found.setdefault(attempt.repeat, attempt)
            if len(found) == state.runs:
                break
    return [found[repeat] for repeat in sorted(found)]


class Loader:
    def __init__(self, campaign: Campaign, ledger: Reader) -> None:
        self._ledger = ledger
        self.readings = Readings(campaign, ledger)
        self.judged_again: set[str] = set()  # fingerprints; the ledger still has their old states
        self.rejected: set[str] = set()  # those of them that have failed by it

    def load(
        self, scope: Scope, cells: Sequence[Cell], lost: Iterable[Attempt] = ()
    ) -> dict[Cell, CellState]:
        """Each cell's, as the next runner will find it once it has counted the `lost` attempts."""
        return self.judge(scope, self.stored(scope, cells, lost))

    def stored(
        self, scope: Scope, cells: Sequence[Cell], lost: Iterable[Attempt] = ()
    ) -> dict[Cell, CellState]:
        fingerprints = [scope.fingerprint(cell) for cell in cells]
        known = self._ledger.cell_states(fingerprints)
        for attempt in lost:
            if attempt.fingerprint in known:
                cell_state.count_lost(known[attempt.fingerprint], attempt)
        return {
            cell: known.get(fingerprint) or CellState(fingerprint, cell.id, scope.revision)
            for cell, fingerprint in zip(cells, fingerprints, strict=True)
        }

    def runs_to_judge(self, scope: Scope, states: dict[Cell, CellState]) -> Iterator[tuple[Cell, Attempt]]:
        for cell, state in states.items():
            if _is_outdated(scope, cell, state):
                yield from ((cell, attempt) for attempt in latest_set(self._ledger, state))

    def judge(self, scope: Scope, states: dict[Cell, CellState]) -> dict[Cell, CellState]:
        for cell, state in states.items():
            if _is_outdated(scope, cell, state):
                self._judge_again(cell, state, bounded=not scope.trial)
                self.judged_again.add(state.fingerprint)
            state.judging = scope.fingerprints.judging(cell)
        return states

    def _judge_again(self, cell: Cell, state: CellState, bounded: bool) -> None:
        runs = latest_set(self._ledger, state)
        # False if a command has failed since those runs.
        by_judging = any(attempt.id == state.attempt for attempt in runs)
        had_failed = bool(state.reason)
        samples: dict[str, list[float]] = {}
        state.passes, reason, last = 0, None, None
        for attempt in runs:
            if (reading := self.readings.of(cell, attempt)) is None:
                break
            (reason, values), last = reading, attempt
            if reason:
                break
            state.passes += 1
            for name, value in values.items():
                samples.setdefault(name, []).append(value)
        cell_state.set_samples(state, samples)
        broken = bounded and not reason and cell_state.has_passed(cell, state)
        if broken and (reason := bounds.breach_of_set(cell.spec, samples)):
            state.passes = 0
        if last and (reason or by_judging):
            state.attempt, state.stage, state.rung = last.id, Stage.RUN.value, last.rung
            state.outcome = "failed" if reason else "passed"
        if reason:
            state.tries, state.broken_sets, state.reason = 1, int(broken), reason
            state.failures += not had_failed
            self.rejected.add(state.fingerprint)
        elif had_failed and by_judging:
            cell_state.forget_tries(state)
            state.failures = 0


def _is_outdated(scope: Scope, cell: Cell, state: CellState) -> bool:
    if not state.runs:
        return False
    if state.judging is None:
        return not scope.fingerprints.judges_as_first(cell)
    return state.judging != scope.fingerprints.judging(cell)
