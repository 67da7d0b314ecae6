"""What a campaign or a site expects of some cells: `[[references]]` and `[[expected_failures]]`."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec.structs import asdict, replace

from outlast._campaign.config.cells import Cell
from outlast._campaign.config.job import Job
from outlast._campaign.config.metrics import BUILT_IN, KeyedMetric, Metric
from outlast._campaign.config.parse import nearest
from outlast._campaign.config.selection import may_select, selector
from outlast._campaign.config.spec import Reference, Site
from outlast._campaign.config.values import listed
from outlast._system.grouping import grouped_by


def apply_expectations(
    files: Sequence[tuple[str, Site]], cells: Sequence[Cell], unlisted: Collection[str]
) -> list[str]:
    """Apply the files' entries, of which the later win. Returns a warning for each that does nothing.

    The `unlisted` jobs have cells still to come, so an entry that may be for those gets no warning.
    """
    if not any(site.references or site.expected_failures for _, site in files):
        return []
    index, warnings = _Index(cells), []
    entries: dict[Cell, list[Reference]] = defaultdict(list)

    def is_to_come(glob: str) -> bool:
        return any(may_select(glob, job) for job in unlisted)

    def find(key: str, globs: str | list[str]) -> list[Cell]:
        found: list[Cell] = []
        for glob in listed(globs):
            found += (own := index.matching(glob))
            if not own and not is_to_come(glob):
                warnings.append(f"{key}: no cell matches `{glob}`")
        return found

    for file, site in files:
        for number, expected in enumerate(site.expected_failures):
            for cell in find(f"{file}: expected_failures[{number}]", expected.cells):
                cell.expected = expected
        # Within a file, an entry for one key wins over those for its whole metric, wherever it stands.
        for number, entry in sorted(enumerate(site.references), key=lambda each: ":" in each[1].metric):
            found = find(key := f"{file}: references[{number}]", entry.cells)
            for cell in (measured := [cell for cell in found if _measures(cell.spec, entry.metric)]):
                entries[cell].append(entry)
            if found and not measured and not is_to_come(listed(entry.cells)[0]):
                hint = nearest(entry.metric, dict.fromkeys(name for it in found for name in it.spec.metrics))
                warnings.append(f"{key}: none of its cells has the metric `{entry.metric}`{hint}")
    variants: dict[tuple[int, ...], Job] = {}
    for cell, job, own in [(cell, cell.spec, own) for cell, own in entries.items()]:
        if (shape := (id(job), *map(id, own))) not in variants:
            variants[shape] = _with_references(job, own)
            warnings += _doubts(cell, variants[shape])
        cell.spec = variants[shape]
    return warnings


class _Index:
    """Finds a glob's cells. A file may have an entry for each of thousands, so whole ids are looked up."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._by_id = {cell.id: cell for cell in cells}
        self._by_job = grouped_by((cell for cell in cells if not cell.is_lister), lambda cell: cell.job)

    def matching(self, glob: str) -> list[Cell]:
        # `include` may have made cells with further axes, which the id picks too.
        if (cell := self._by_id.get(glob)) and not cell.spec.include and not cell.is_lister:
            return [cell]
        candidates = (cell for job, own in self._by_job.items() if may_select(glob, job) for cell in own)
        return list(filter(selector(glob), candidates))


def _measures(job: Job, name: str) -> bool:
    return job.owner(name) is not None or (name in BUILT_IN and bool(job.run))


def _with_references(job: Job, entries: Sequence[Reference]) -> Job:
    metrics = dict(job.metrics)
    keyed: dict[str, dict[str, Metric]] = defaultdict(dict)
    for entry in entries:
        name = job.owner(entry.metric) or entry.metric
        metric = metrics.get(name) or Metric(unit=BUILT_IN[name])
        if name == entry.metric:
            metrics[name] = _bounded_by(metric, entry)
            keyed[name] = {key: _bounded_by(each, entry) for key, each in keyed[name].items()}
        else:
            key = entry.metric[len(name) + 1 :]
            keyed[name][key] = _bounded_by(keyed[name].get(key, metric), entry)
    for name, own in keyed.items():
        if own:
            metrics[name] = KeyedMetric(**asdict(metrics[name]), own=own)
    return replace(job, metrics=metrics)


def _bounded_by(metric: Metric, entry: Reference) -> Metric:
    """The metric with the entry's keys. A bound replaces the earlier ones on its side, relative or absolute."""
    metric = replace(metric, better=metric.direction)
    if entry.reference is not None:
        metric.reference = entry.reference
    if entry.lower is not None or entry.min is not None:
        metric.lower, metric.min = entry.lower, entry.min
    if entry.upper is not None or entry.max is not None:
        metric.upper, metric.max = entry.upper, entry.max
    return metric


def _doubts(cell: Cell, job: Job) -> list[str]:
    """Warnings about keys that `[[references]]` have left with nothing to do."""
    found = []
    for name, metric in job.metrics.items():
        each_key = {f"{name}:{key}": each for key, each in metric.for_keys.items()}
        for own, each in (each_key or {name: metric}).items():
            if each.reference is None and (each.lower is not None or each.upper is not None):
                found.append(f"{cell.id}: {own} has no `reference`, so its `lower` and `upper` fail nothing")
            elif each.reference is not None and each.bounds == (-math.inf, math.inf):
                found.append(f"{cell.id}: {own} has no `lower` or `upper`, so its reference fails nothing")
    return found
