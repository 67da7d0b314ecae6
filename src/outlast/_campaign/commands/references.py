"""`outlast references`: entries for a site file, from each cell's last set of repeats that passed."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from outlast._analysis.intervals import median
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.job import NODE
from outlast._campaign.config.metrics import PEER_KEYS, Metric
from outlast._campaign.state.comparisons import check_metrics
from outlast._campaign.state.history import by_metric, on_usual_rung
from outlast._campaign.state.status import Status
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign.rows import Attempt
from outlast._system.errors import BadInput
from outlast._system.quantities import some_of


def show_references(
    campaign: Campaign, console: Console, *, select: Sequence[str], metrics: Sequence[str], tolerance: float
) -> None:
    cells = [cell for cell in campaign.matching(select) if cell.spec.run and not cell.unavailable]
    check_metrics(cells, metrics)
    # Nodes are held to what is usual among them: with a reference of its own, a slow node would pass for ever.
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    specs: dict[tuple[str, str], Metric] = {}
    lacking = []
    with campaign.read_ledger() as ledger:
        status = Status(campaign, ledger)
        for cell in (cell for cell in cells if metrics or cell.spec.declared_metrics):
            if not (runs := _last_good_set(status, cell)):
                lacking.append(cell.id)
            values_of_runs = (status.loader.readings.values(cell, run) for run in on_usual_rung(runs))
            for name, values in by_metric(values_of_runs).items():
                owner, metric = cell.spec.owner(name), cell.spec.metric(name)
                is_wanted = {name, owner} & set(metrics) if metrics else owner and cell.spec.declares(owner)
                if metric and is_wanted:
                    key = (_cells_like(cell), owner if owner and metric.by in PEER_KEYS else name)
                    samples[key] += values
                    specs[key] = metric
    if not samples:
        raise BadInput("no chosen cell has passed with a metric yet; `outlast run` comes first")
    if lacking:
        console.warn(f"left out, since they have no set of repeats that passed: {some_of(lacking, 10)}")
    for (chosen, name), values in samples.items():
        metric, middle = specs[chosen, name], median(values)
        print("", *_entry(chosen, name, metric, middle, tolerance), sep="\n")
        far = [value for value in values if abs(value - middle) > tolerance * abs(middle)]
        if outside := [value for value in far if metric.direction is None or metric.is_worse(middle, value)]:
            share = f"{len(outside)} of {len(values)} values of {name}"
            console.warn(f"{chosen}: {share} would not pass; see --tolerance")


def _last_good_set(status: Status, cell: Cell) -> list[Attempt]:
    """The runs of the latest whole set of repeats that passed with today's commands."""
    found: list[Attempt] = []
    for attempt in status.latest_attempts(cell):
        if not (attempt.counts and attempt.is_sample and status.fingerprints.is_current(cell, attempt)):
            continue
        if found and (found[-1].fingerprint, found[-1].repeat) != (attempt.fingerprint, attempt.repeat + 1):
            found = []
        found = [*found, attempt] if attempt.outcome == "passed" else []
        if found and attempt.repeat == 1 and len(found) >= cell.spec.repeats:
            return found
    return []


def _cells_like(cell: Cell) -> str:
    """The glob for a cell or, if it is one node's, for those of all the nodes."""
    if not cell.spec.each_node or NODE not in cell.params:
        return cell.id
    return cell.id.replace(f"{NODE}={cell.params[NODE].text}", f"{NODE}=*")


def _entry(cells: str, name: str, metric: Metric, reference: float, tolerance: float) -> Iterator[str]:
    yield "[[references]]"
    yield f"cells = {_quoted(cells)}"
    yield f"metric = {_quoted(name)}"
    unit = f"  # {metric.unit}" if metric.unit and metric.unit.isprintable() else ""
    yield f"reference = {float(f'{reference:.6g}')!r}{unit}"
    if metric.direction != "lower":
        yield f"lower = {-tolerance:g}"
    if metric.direction != "higher":
        yield f"upper = {tolerance:g}"


def _quoted(text: str) -> str:
    """A string of TOML, which has JSON's escapes but for those of surrogates, and wants one for DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
