"""Nodes that are slower than their peers: among a job's `each_node` cells, or among the keys of one metric."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from outlast._analysis.intervals import median
from outlast._campaign.config.job import NODE
from outlast._campaign.config.metrics import PEER_KEYS
from outlast._campaign.state.status import CellStatus, Measure
from outlast._campaign.words import change, measure

_DEVIATIONS = 3 * 1.4826  # median absolute deviations: three standard deviations, were the values normal
_FEWEST_FOR_SPREAD = 4  # peers


class Slow(NamedTuple):
    status: CellStatus
    ratio: float  # of its median to its peers'
    words: str


class _Member(NamedTuple):
    status: CellStatus
    node: str
    measured: Measure


def slow_nodes(statuses: Iterable[CellStatus]) -> list[Slow]:
    """The nodes that stand out for the worse, by more than the metric's threshold and than their peers' own spread."""
    groups: dict[tuple[object, ...], list[_Member]] = defaultdict(list)
    for status in statuses:
        cell, job = status.cell, status.cell.spec
        has_peers = job.each_node or any(metric.by in PEER_KEYS for metric in job.metrics.values())
        if not has_peers or not status.is_whole:
            continue
        # Other commits and other rungs are other work.
        alike = (cell.job, status.stored.revision, status.rung)
        for name, measured in status.metrics.items():
            if (owner := job.owner(name)) and job.metrics[owner].by in PEER_KEYS and not job.each_node:
                groups[owner, cell.id].append(_Member(status, name[len(owner) + 1 :], measured))
            elif job.each_node and NODE in cell.params:
                others = sorted(pair for pair in cell.texts.items() if pair[0] != NODE)
                groups[name, *alike, *others].append(_Member(status, cell.params[NODE].text, measured))
    found = [each for key, members in groups.items() for each in _slow(str(key[0]), members)]
    return sorted(found, key=lambda each: -abs(each.ratio - 1))


def _slow(name: str, members: Sequence[_Member]) -> Iterator[Slow]:
    metric = members[0].status.cell.spec.metric(name)
    if len(members) < 2 or metric is None or metric.direction is None:
        return
    sign = 1 if metric.direction == "higher" else -1  # so that more is better
    medians = sorted(sign * each.measured.median for each in members)
    usual = medians[len(medians) // 2]  # of two middle ones, the better
    spread = median([abs(each - usual) for each in medians]) if len(medians) >= _FEWEST_FOR_SPREAD else 0
    # A node's repeats may all be worse than its peers' median by chance, unless they are worse than a usual bad repeat.
    bad_repeat = sorted(min(sign * it for it in each.measured.samples) for each in members)[len(members) // 2]
    for status, node, measured in members:
        gap = usual - sign * measured.median
        stands_out = gap > max(metric.matters * abs(usual), _DEVIATIONS * spread)
        if usual and stands_out and sign * measured.median < bad_repeat:
            label = f"rank {node}" if metric.by == "rank" else node
            ratio = measured.median / (sign * usual)
            values = f"{measure(measured.median, metric.unit)}, against {measure(sign * usual, metric.unit)}"
            yield Slow(status, ratio, f"{label} is {change(ratio, metric)} than its peers: {name} {values}")
