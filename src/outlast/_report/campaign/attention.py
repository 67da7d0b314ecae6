"""What a reader should look at first, the worst first."""

from collections import Counter
from typing import NamedTuple

from outlast._campaign.state.cell_state import State
from outlast._ledger.campaign.rows import Stage
from outlast._report.campaign.history import Entry, History
from outlast._report.campaign.results import Record, Results
from outlast._report.marks import MARKS, Mark, outcome_mark
from outlast._system.quantities import counted, some_of

_WORST_FIRST = ("spent", "failed", "running", "pending", "flaky", "late", "noisy", "unfinished")


class Concern(NamedTuple):
    record: Record
    mark: Mark
    why: str
    turn: tuple[Entry | None, Entry] | None = None  # its last pass, and the failure after that
    blocks: int = 0


def concerns(results: Results, history: History) -> list[Concern]:
    """The cells that need attention. A blocked cell is counted with the one that blocks it."""
    statuses = (record.status for record in results.records)
    blocks = Counter(status.blocker for status in statuses if status.state is State.BLOCKED)
    found = [_concern(record, history, blocks[record.cell]) for record in results.records]
    return sorted(filter(None, found), key=lambda concern: _rank(concern.mark))


def _rank(mark: Mark) -> int:
    return _WORST_FIRST.index(mark.style) if mark.style in _WORST_FIRST else 2


def _concern(record: Record, history: History, blocks: int) -> Concern | None:
    state, entries = record.status.state, history.entries[record]
    if state in (State.FAILED, State.SPENT) or blocks:
        return Concern(record, record.mark, record.note, history.last_pass_and_first_failure(record), blocks)
    if state is not State.PASSED:
        # In a soak, a broken cell is running again much of the time.
        turn = history.last_pass_and_first_failure(record)
        if state is State.RUNNING and turn:
            last = next(entry for entry in reversed(entries) if entry.failed)
            return Concern(record, record.mark, f"last time: {last.attempt.reason or last.mark.words}", turn)
        return None
    if record.slow:
        why = some_of([each.words for each in record.slow])
        return Concern(record, MARKS["noisy"]._replace(sign="↘", words="slow node"), why)
    if record.status.passed_unexpectedly:
        return Concern(record, MARKS["flaky"]._replace(words="passed unexpectedly"), record.note)
    fingerprint = record.status.stored.fingerprint
    own = [each for each in record.attempts if each.fingerprint == fingerprint]
    if failures := record.failures:
        why = failures[-1].reason or failures[-1].outcome
        return Concern(record, MARKS["flaky"], f"passed after {counted(len(failures), 'failure')}: {why}")
    if (rung := record.status.stored.rung) > 1:
        return Concern(record, outcome_mark("passed", rung, rung), f"timeout on rung {rung - 1}")
    if record.noisy:
        spreads = (f"{name} varies by {record.metrics[name].cv:.0%}" for name in record.noisy)
        return Concern(record, MARKS["noisy"], ", ".join(spreads))
    if own and own[-1].stage == Stage.CLEANUP and own[-1].outcome in ("failed", "timeout", "lost"):
        return Concern(record, MARKS["unfinished"]._replace(words="cleanup failed"), own[-1].reason or "")
    return None
