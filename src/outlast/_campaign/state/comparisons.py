"""Comparing cells' samples: each with its base along an axis, or with itself at another commit."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from outlast._analysis.intervals import FEWEST, RISK, Verdict, estimate, median
from outlast._campaign.config.cells import Cell, axes_of
from outlast._campaign.config.metrics import BUILT_IN
from outlast._campaign.config.parse import nearest
from outlast._campaign.state.cell_state import State, samples_of
from outlast._campaign.state.loading import latest_set
from outlast._campaign.state.readings import built_in
from outlast._campaign.state.status import CellStatus, Status
from outlast._ledger.campaign.rows import Machine, commit_of
from outlast._system.errors import BadInput
from outlast._system.quantities import counted


class Pair(NamedTuple):
    base: CellStatus
    other: CellStatus
    group: str = ""  # pairs that a geometric mean takes together


class Comparison(Struct):
    """One metric of one pair. The fields are those of `compare --json`."""

    cell: str
    base: str
    metric: str
    unit: str
    better: str | None
    threshold: float
    samples: int
    base_samples: int
    median: float | None
    base_median: float | None
    verdict: Verdict = Verdict.UNSURE
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    moved: bool = False
    note: str | None = None
    undecided: str | None = None  # what it would take to rule out a change for the worse


class Mean(Struct):
    group: str
    metric: str
    ratio: float
    cells: int


class Table(Struct):
    comparisons: list[Comparison]
    geometric_means: list[Mean]
    missing: list[str]  # cells that lack a whole set of repeats, with their states
    warnings: list[str]


def along_axis(status: Status, cells: Sequence[Cell], axis: str, base: str) -> list[Pair]:
    """Each of `cells` that has another value of `axis`, with the cell that differs from it only by having `base`."""
    runs = [cell for cell in status.campaign.cells if cell.spec.run]
    if axis not in (axes := axes_of(runs)):
        raise BadInput(f"--axis: no job with a `run` has the axis `{axis}`{nearest(axis, axes)}")
    if base not in axes[axis]:
        raise BadInput(f"--base: `{base}` is no value of {axis}{nearest(base, axes[axis])}")
    by_params = {(cell.job, frozenset(cell.texts.items())): cell for cell in runs}
    pairs = []
    for cell in cells:
        texts = cell.texts
        partner = by_params.get((cell.job, frozenset((texts | {axis: base}).items())))
        if partner and texts.get(axis, base) != base:
            pairs.append(Pair(status.cells[partner.index], status.cells[cell.index], f"{axis}={texts[axis]}"))
    if not pairs:
        raise BadInput(f"no chosen cell differs only in {axis} from one with {axis}={base}")
    return pairs


def between_commits(status: Status, cells: Sequence[Cell], old: str, new: str) -> list[Pair]:
    runs = [cell for cell in cells if cell.spec.run]
    if not runs:
        raise BadInput("no chosen cell has a `run`, so there is nothing to compare")
    revisions = status.ledger.revisions()

    def latest_at(commit: str) -> list[CellStatus]:
        """Each cell's latest status at a commit. With companions, one commit may be in several revisions."""
        own = [each for each in revisions if commit_of(each) == commit and status.campaign.follows(each)]
        if not own:
            raise BadInput(f"nothing has run at {commit[:10]}; measure it with `outlast run --at`")
        choices = zip(*(status.at(revision, runs) for revision in own), strict=True)
        return [max(each, key=lambda one: (one.is_whole, one.stored.attempt or 0)) for each in choices]

    return [Pair(*each) for each in zip(latest_at(old), latest_at(new), strict=True)]


class _Side:
    """A cell's latest set of repeats."""

    def __init__(self, status: Status, own: CellStatus, machines: Mapping[int, Machine]) -> None:
        runs = latest_set(status.ledger, own.stored)
        self.samples = samples_of(own.stored, any_rung=True)
        measured = [built_in(run) for run in runs]
        for name in BUILT_IN.keys() - own.cell.spec.metrics.keys():
            self.samples[name] = [each[name] for each in measured if name in each]
        self.machines = {machines[run.machine] for run in runs if run.machine in machines and run.machine}
        self.starts = [run.started for run in runs]
        self.rungs = [run.rung for run in runs]
        self.is_skipped = own.state is State.SKIPPED


def compare(status: Status, pairs: Sequence[Pair], metrics: Sequence[str], threshold: float | None) -> Table:
    """Compare each pair on `metrics`: by default, those that the jobs declare or, if none does, wall time."""
    check_metrics([pair.other.cell for pair in pairs], metrics)
    if not metrics and not any(pair.other.cell.spec.declared_metrics for pair in pairs):
        metrics = ["wall_time"]
    machines = status.ledger.machines()
    statuses = {each.stored.fingerprint: each for pair in pairs for each in (pair.base, pair.other)}
    sides = {fingerprint: _Side(status, each, machines) for fingerprint, each in statuses.items()}
    compared, tests = [], []
    for pair in pairs:
        base, other = sides[pair.base.stored.fingerprint], sides[pair.other.stored.fingerprint]
        if names := list(_names(pair.other.cell, metrics, base, other)):
            compared.append((pair, base, other))
        tests += [(pair, name, base, other) for name in names]
    # Bonferroni's correction: the intervals hold all together, however many there are.
    counts = (min(len(side.samples.get(name, ())) for side in both) for _, name, *both in tests)
    risk = RISK / max(1, sum(count >= FEWEST for count in counts))
    rows = [_comparison(*test, risk, threshold) for test in tests]
    missing = [_lack(it) for pair, *_ in compared for it in (pair.base, pair.other) if not it.is_whole]
    means = _means(rows, [pair.group for pair, *_ in tests])
    return Table(rows, means, list(dict.fromkeys(missing)), list(_warnings(compared)))


def check_metrics(cells: Sequence[Cell], metrics: Sequence[str]) -> None:
    """Refuse a name, given with --metric, that none of these cells has."""
    for name in metrics:
        if not any(cell.spec.metric(name) for cell in cells):
            known = dict.fromkeys([*(each for cell in cells for each in cell.spec.metrics), *BUILT_IN])
            raise BadInput(f"--metric: no chosen cell has the metric `{name}`{nearest(name, known)}")


def _names(cell: Cell, wanted: Sequence[str], *sides: _Side) -> Iterator[str]:
    job = cell.spec
    for name in dict.fromkeys(wanted or job.declared_metrics):
        if name in job.metrics and job.metrics[name].has_keys:
            own = (each for side in sides for each in side.samples if job.owner(each) == name)
            yield from dict.fromkeys(own) or [name]
        elif job.metric(name) and name != job.rung_metric:
            yield name


def _comparison(
    pair: Pair, name: str, base: _Side, other: _Side, risk: float, threshold: float | None
) -> Comparison:
    metric = pair.other.cell.spec.metric(name)
    old, new = base.samples.get(name, []), other.samples.get(name, [])
    assert metric
    row = Comparison(
        cell=pair.other.cell.id,
        base=pair.base.cell.id,
        metric=name,
        unit=metric.unit,
        better=metric.direction,
        threshold=metric.matters if threshold is None else threshold,
        samples=len(new),
        base_samples=len(old),
        median=median(new) if new else None,
        base_median=median(old) if old else None,
    )
    if base.rungs and other.rungs and len({*base.rungs, *other.rungs}) > 1:
        _compare_rungs(row, base.rungs, other.rungs)
    elif old and new:
        _compare_samples(row, old, new, risk)
    elif base.is_skipped and other.is_skipped:
        row.note = "both were skipped"
    elif base.is_skipped or other.is_skipped:
        row.note = "the base was skipped" if base.is_skipped else "it was skipped"
        row.undecided = "runs of the side that was skipped"
    elif new and base.rungs:  # a new benchmark, which has nothing to be worse than
        row.note = "the base lacks this metric"
    elif old and other.rungs:
        row.note = "only the base has this metric"
        row.undecided = "the metric back, or --metric to leave it out"
    else:
        row.note = "the base has no samples" if new else "no samples"
        row.undecided = "passing runs of both sides"
    return row


def _compare_rungs(row: Comparison, old: Sequence[int], new: Sequence[int]) -> None:
    """The rungs of a ladder do different work, so no values are compared. To fall to a later rung is worse."""
    row.median = row.base_median = None
    before, after = (" and ".join(map(str, sorted(set(rungs)))) for rungs in (old, new))
    row.note = f"passed on rung {after}, and the base on rung {before}"
    if min(new) >= max(old) and statistics.median_high(new) > max(old):
        row.verdict = Verdict.WORSE
    elif min(old) >= max(new) and statistics.median_low(old) > max(new):
        row.verdict = Verdict.BETTER
    else:
        row.undecided = "every repeat on one rung, as with a longer timeout"


def _compare_samples(row: Comparison, old: Sequence[float], new: Sequence[float], risk: float) -> None:
    found = estimate(old, new, risk)
    row.ratio, row.low, row.high = (each if math.isfinite(each) else None for each in found)
    row.verdict, row.moved = found.verdict(row.better, row.threshold), found.moved(row.threshold)
    if min(len(old), len(new)) < FEWEST:
        row.low, row.note = None, f"fewer than {FEWEST} samples"
        row.undecided = f"`repeats` of at least {FEWEST}, and 10 is usual"
    elif row.better is None and row.moved:
        row.note = f"surely {'higher' if found.ratio > 1 else 'lower'}, but the metric has no `better`"
        row.undecided = 'better = "higher" or "lower"'
    elif row.verdict is Verdict.UNSURE:
        may_be_higher, may_be_lower = found.high > 1 + row.threshold, found.low < 1 - row.threshold
        if (may_be_higher and row.better != "higher") or (may_be_lower and row.better != "lower"):
            row.undecided = f"more `repeats`, or a threshold above {row.threshold:.0%}"


def _means(rows: Sequence[Comparison], groups: Sequence[str]) -> list[Mean]:
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row, group in zip(rows, groups, strict=True):
        if row.ratio is not None and row.ratio > 0:
            ratios[group, row.metric.partition(":")[0]].append(row.ratio)
    return [Mean(*key, statistics.geometric_mean(each), len(each)) for key, each in ratios.items()]


def _lack(status: CellStatus) -> str:
    commit = commit_of(status.stored.revision)
    return f"{status.cell.id}{f' at {commit[:10]}' if commit else ''} is {status.state}"


def _warnings(compared: Sequence[tuple[Pair, _Side, _Side]]) -> Iterator[str]:
    def of(pairs: Sequence[Pair]) -> str:
        more = f" and {counted(len(pairs) - 1, 'other cell')}" if len(pairs) > 1 else ""
        return f"{pairs[0].other.cell.id}{more}"

    unlike, apart, moved = [], [], []
    machines: list[Machine] = []
    for pair, base, other in compared:
        if len(kinds := {each.kind: each for each in base.machines | other.machines}) > 1:
            unlike.append(pair)
            machines = machines or sorted(kinds.values(), key=lambda each: each.kind)
        enough = min(len(base.starts), len(other.starts)) >= FEWEST
        if enough and (max(base.starts) < min(other.starts) or max(other.starts) < min(base.starts)):
            apart.append(pair)
        old, new = pair.base.stored.revision, pair.other.stored.revision
        differ = old != new if pair.group else old.split()[1:] != new.split()[1:]
        if base.starts and other.starts and differ:
            moved.append(pair)
    if unlike:
        described = (f"{each.host} ({', '.join(filter(None, each.kind))})" for each in machines)
        yield f"{of(unlike)}: measured on unlike machines: {' and '.join(described)}"
    if apart:
        mend = (
            "set `interleave = true` and `run --fresh`" if apart[0].group else "`run --fresh --at A --at B`"
        )
        yield f"{of(apart)}: not measured in turns with the base, so drift may pass for a change; to mend that, {mend}"
    if moved:
        yield f"{of(moved)}: the base ran at another commit{'' if moved[0].group else ' of a companion'}"
