"""What a cell's state in the ledger means, and every change to it. No other module assigns to a `CellState`."""

import re
import statistics
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path

import msgspec

from outlast._analysis.intervals import is_precise
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.job import Job
from outlast._campaign.parsers.output import Reading
from outlast._campaign.state import bounds
from outlast._ledger.campaign.rows import Attempt, CellState, Fault, Folder, Stage

_ByRepeat = dict[str, list[float | None]]  # each metric's value in each repeat, which may lack one
_SAMPLES = msgspec.json.Decoder(_ByRepeat)


class State(StrEnum):
    """A cell's state in one word, as `status` shows it."""

    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    SPENT = "spent"
    BLOCKED = "blocked"
    PENDING = "pending"
    RUNNING = "running"


def usual_rung(rungs: Sequence[int]) -> int:
    """The rung whose values stand for a set of runs. Rungs do different work, so their values are never pooled."""
    return statistics.median_high(rungs or [1])


def rungs_of(state: CellState) -> list[int]:
    """The rung of each repeat that the state has samples of."""
    if not state.samples:
        return []
    return msgspec.json.decode(state.rungs, type=list[int]) if state.rungs else [1] * state.runs


def samples_of(
    state: CellState, repeats: int | None = None, *, any_rung: bool = False
) -> dict[str, list[float]]:
    """Each metric's values in the latest set of repeats, or in its first `repeats`: those of their usual rung."""
    table = _by_repeat(state)
    if state.rungs and not any_rung:
        usual = usual_rung(rungs := rungs_of(state)[:repeats])
        table = {
            name: [it for it, rung in zip(table[name], rungs, strict=False) if rung == usual]
            for name in table
        }
    found = {name: [value for value in own[:repeats] if value is not None] for name, own in table.items()}
    return {name: own for name, own in found.items() if own}


def _by_repeat(state: CellState) -> _ByRepeat:
    return _SAMPLES.decode(state.samples) if state.samples else {}


def _put(table: _ByRepeat, repeat: int, values: Mapping[str, float]) -> None:
    for name in table | dict(values):
        own = table.setdefault(name, [])
        own += [None] * (repeat - len(own))
        own[repeat - 1] = values.get(name)


def _set_samples(state: CellState, table: _ByRepeat, rungs: Sequence[int]) -> None:
    state.samples = msgspec.json.encode(table).decode() if table else None
    state.rungs = msgspec.json.encode(rungs).decode() if table and max(rungs, default=1) > 1 else None


def begin_stage(state: CellState, stage: Stage) -> None:
    state.folder = {Stage.BUILD: Folder.OPEN, Stage.RUN: Folder.READY}.get(stage, Folder.CLEANING)


def set_folder(state: CellState, folder: Folder) -> None:
    state.folder = folder


def move_to_rung(state: CellState, rung: int) -> None:
    state.next_rung = rung


def begin_turn(cell: Cell, state: CellState, *, keep_folder: bool) -> None:
    """Get ready for a turn of `soak`, in which no earlier try, skip or expected failure counts."""
    if is_skipped(state):
        forget_passes(state)
    if failed_as_expected(cell, state):
        state.reason = None
    state.tries, state.broken_sets, state.failures, state.next_rung = 0, 0, 0, 1
    if not keep_folder:
        state.folder = Folder.GONE


def begin_trial(state: CellState, passes: int, *, keep_folder: bool) -> None:
    """Get ready for a bisection's next run, which follows so many passes in its set of repeats."""
    forget_tries(state)
    keep_repeats(state, passes)
    state.passes = passes
    if not keep_folder:
        state.folder = Folder.GONE


def fail_unstarted(state: CellState, reason: str, outcome: str | None = None) -> None:
    """Record a failure that came before any attempt, as of a checkout or of a bisected cell's need."""
    state.reason, state.outcome, state.stage, state.attempt = reason, outcome, None, None


def count_pass(state: CellState, attempt: Attempt) -> None:
    """Count a repeat, within its bounds or not, or the build of a job that has no run."""
    _conclude(state, attempt)
    table, rungs = (_by_repeat(state), rungs_of(state)[: state.passes]) if state.passes else ({}, [])
    values = attempt.values
    if attempt.repeat == 1:  # an earlier turn's keys, such as its nodes, may not be this one's
        table = {name: table[name] for name in values if name in table}
    _put(table, attempt.repeat, values)
    rungs[attempt.repeat - 1 : attempt.repeat] = [attempt.rung]
    _set_samples(state, table, rungs)
    # In `soak` it replaces that repeat of the turn before, so a turn that is cancelled takes no pass away.
    state.passes = max(state.passes, attempt.repeat)
    state.runs = state.passes if attempt.stage == Stage.RUN else 0
    # Only a whole set makes up for one that broke a bound.
    state.tries, state.reason = state.broken_sets, None


def count_skip(state: CellState, attempt: Attempt) -> None:
    """Count a skipped build or run, after which the cell is done, whatever its repeats."""
    _conclude(state, attempt)
    if attempt.seconds is None:
        state.stage = None  # no command ran
    state.passes, state.runs, state.samples = 0, 0, None
    forget_tries(state)


def is_skipped(state: CellState) -> bool:
    return state.outcome == "skipped"


def is_skipped_for_need(cell: Cell, state: CellState) -> bool:
    return is_skipped(state) and state.stage is None and not cell.unavailable


def is_expected(cell: Cell, result: Attempt | CellState) -> bool:
    """Whether an entry of `[[expected_failures]]` covers this result. A lost attempt says nothing of the cell."""
    if cell.expected is None or result.outcome not in ("failed", "timeout"):
        return False
    return re.search(cell.expected.match, result.reason or "") is not None


def failed_as_expected(cell: Cell, state: CellState) -> bool:
    """Whether its failure is expected. The ledger has it as any other, so it counts again once its entry has gone."""
    return bool(state.reason) and is_expected(cell, state)


def has_no_verdict(cell: Cell, state: CellState) -> bool:
    """Whether it is done without having passed: it was skipped, or has failed as expected."""
    return is_skipped(state) or failed_as_expected(cell, state)


def skips_dependants(cell: Cell, state: CellState) -> bool:
    """Whether it is done, and has made nothing for its dependants. A run that skipped itself lets them go on."""
    return (is_skipped(state) and state.stage != Stage.RUN) or failed_as_expected(cell, state)


def skipping_need(cell: Cell, states: Mapping[Cell, CellState]) -> Cell | None:
    """A need for whose sake the cell is skipped. Of several cells of one job, any that is left keeps it going."""
    for group in cell.needs:
        if group.cells and all(skips_dependants(need, states[need]) for need in group.cells):
            return group.cells[0]
    return None


def judge_bounds(job: Job, state: CellState, attempt: Attempt, *, whole: bool) -> bool:
    """Judge a repeat after `count_pass`. Returns whether the set has failed, which it does only once it is `whole`."""
    reason = bounds.breach_of_run(job, attempt.values)
    if reason or whole:
        keep_repeats(state, attempt.repeat)
    if whole:
        reason = _breach_of_set(job, state)
    if reason:
        attempt.outcome, attempt.reason, attempt.fault = "failed", reason, Fault.BOUNDS.value
        state.outcome = attempt.outcome
    return whole and bool(reason)


def _breach_of_set(job: Job, state: CellState) -> str | None:
    return bounds.breach_of_set(job, samples_of(state, any_rung=True), samples_of(state))


def keep_repeats(state: CellState, count: int) -> None:
    if count < state.runs:
        table = {name: own[:count] for name, own in _by_repeat(state).items() if count}
        _set_samples(state, table, rungs_of(state)[:count])
    state.passes, state.runs = min(state.passes, count), min(state.runs, count)


def count_failure(state: CellState, attempt: Attempt, *, use_try: bool = True) -> None:
    _conclude(state, attempt)
    attempt.final = True
    state.tries += use_try
    state.failures += 1
    state.reason = attempt.reason or attempt.outcome
    if attempt.fault == Fault.BOUNDS:
        # Its samples stay to be seen, but the next try is a whole new set: no retry picks the good values.
        state.passes, state.broken_sets = 0, state.tries
    elif attempt.round or (attempt.stage == Stage.RUN and attempt.repeat):
        keep_repeats(state, max(attempt.repeat - 1, 0))
        if attempt.fault:
            state.runs = attempt.repeat


def count_lost(state: CellState, attempt: Attempt) -> None:
    """Count an attempt that died with its runner. If it had started, it may be what took the machine down."""
    if attempt.waiting or attempt.outcome == "cancelled":  # `status` counts one twice
        attempt.outcome, attempt.reason = "cancelled", "the runner died before it began"
        attempt.waiting = None
        return
    attempt.outcome, attempt.reason = "lost", "the runner died while it ran"
    if attempt.counts:
        count_failure(state, attempt)
        state.alone = True


def judge_again(
    job: Job, state: CellState, runs: Sequence[Attempt], readings: Sequence[Reading], *, bounded: bool
) -> bool:
    """Replace the verdict on the latest `runs`, of which the first ones have `readings`. Returns whether they fail."""
    by_judging = any(attempt.id == state.attempt for attempt in runs)  # or else a command has failed since
    had_failed, reason = bool(state.reason), readings[-1][0] if readings else None
    table: _ByRepeat = {}
    for repeat, (_, values) in enumerate(readings, 1):
        _put(table, repeat, values)
    state.passes = len(readings) - bool(reason)
    _set_samples(state, table, [run.rung for run in runs[: state.passes]])
    broken = bounded and not reason and is_whole(job, state, state.passes)
    if broken and (reason := _breach_of_set(job, state)):
        state.passes = 0
    if readings and (reason or by_judging):
        last = runs[len(readings) - 1]
        state.attempt, state.stage, state.rung = last.id, Stage.RUN.value, last.rung
        state.outcome = "failed" if reason else "passed"
    if reason:
        state.tries, state.broken_sets, state.reason = 1, int(broken), reason
        state.failures += not had_failed
    elif had_failed and by_judging:
        forget_tries(state)
        state.failures = 0
    return bool(reason)


def set_judging(state: CellState, digest: str) -> None:
    """Note that it now stands as these keys, and this release, judge it."""
    state.judging, state.reread = digest, False


def carry_tries(job: Job, state: CellState, tries: int) -> None:
    """Let a cell that was failing at an earlier commit keep that count at a new one, but give it one more try."""
    state.tries = state.broken_sets = min(tries, job.max_tries - 1)


def _conclude(state: CellState, attempt: Attempt) -> None:
    state.attempt, state.stage = attempt.id, attempt.stage
    state.outcome, state.rung = attempt.outcome, attempt.rung
    state.next_rung, state.alone = 1, False


def forget_tries(state: CellState) -> None:
    state.tries, state.broken_sets, state.reason = 0, 0, None


def forget_passes(state: CellState) -> None:
    """Have the cell made again, from an empty folder."""
    state.passes, state.runs, state.samples = 0, 0, None
    state.folder, state.next_rung = Folder.GONE, 1
    if is_skipped(state):
        state.outcome = None


def start_over(state: CellState) -> None:
    forget_tries(state)
    forget_passes(state)
    state.failures = 0


def has_passed(cell: Cell, state: CellState) -> bool:
    """Whether it has passed, was skipped or has failed as expected: nothing is left to do, and it blocks nobody."""
    return is_whole(cell.spec, state, state.passes) or failed_as_expected(cell, state)


def is_whole(job: Job, state: CellState, repeats: int) -> bool:
    """Whether its first `repeats` samples are all that the job wants."""
    if repeats < job.passes_wanted:
        return is_skipped(state)
    return job.precision is None or repeats >= job.most_repeats or not imprecise(job, state, repeats)


def imprecise(job: Job, state: CellState, repeats: int) -> list[str]:
    """The metrics whose medians are not yet known to the job's `precision`."""
    if job.precision is None:
        return []
    samples = samples_of(state, repeats).items()
    return [name for name, own in samples if job.declares(name) and not is_precise(own, job.precision)]


def is_spent(cell: Cell, state: CellState) -> bool:
    return state.tries >= cell.spec.max_tries and not has_passed(cell, state)


def is_usable(campaign: Campaign, cell: Cell, state: CellState) -> bool:
    """Whether it has passed and still has its folder, as its dependants need, or else has no folder to give them."""
    return skips_dependants(cell, state) or (has_passed(cell, state) and has_folder(campaign, cell, state))


def has_folder(campaign: Campaign, cell: Cell, state: CellState) -> bool:
    folder = Path(campaign.folder.stage(cell.job, state.fingerprint))
    if state.folder != Folder.READY or not folder.is_dir():
        return False
    # What it made may be in its tree, which goes when the branch moves on, and stays gone if that comes back.
    return not state.revision or campaign.folder.tree(state.revision, state.fingerprint).is_dir()
