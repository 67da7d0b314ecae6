"""What a run measured, by today's keys: from the ledger where they are the keys of its day, or else from its files."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import judging_keys
from outlast._campaign.config.job import Job
from outlast._campaign.config.metrics import BOUND_KEYS, BUILT_IN, Metric
from outlast._campaign.parsers import output
from outlast._campaign.parsers.matches import Bounds, MetricPattern
from outlast._campaign.parsers.output import Reading, Search
from outlast._campaign.state import bounds
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Fault

_ORIGIN = ("pattern", "decimal", "by", "pick", "file", "key", "benchmark")
_OF_OUTPUT = (Fault.OUTPUT, Fault.UNREAD)
_BOUNDS = (*BOUND_KEYS, "own", "judge")


def search_for(job: Job, found: Mapping[str, Any] | None = None) -> Search:
    """What the job looks for in a run's output, less what has been looked for under the definition `found`."""
    keys, found = judging_keys(job), found or {}
    known, wanted = _of_metrics(found, _ORIGIN), _of_metrics(keys, _ORIGIN)
    new = [(name, each) for name, each in job.metrics.items() if known.get(name) != wanted[name]]
    return Search(
        expect=[each for each in keys["expect"] if each not in found.get("expect", ())],
        reject=[each for each in keys["reject"] if each not in found.get("reject", ())],
        patterns={name: _pattern_of(each) for name, each in new if each.pattern is not None},
        files={name: (each.file, each.key, each.benchmark) for name, each in new if each.file},
    )


def _pattern_of(metric: Metric) -> MetricPattern:
    bounds: dict[str | None, Bounds] = {}
    if metric.minds_every_match:
        bounds = {None: metric.bounds, **{key: each.bounds for key, each in metric.for_keys.items()}}
    return MetricPattern(metric.pattern or "", metric.decimal, metric.by, metric.pick, bounds)


def built_in(attempt: Attempt) -> dict[str, float]:
    measured = (attempt.seconds, attempt.cpu_seconds, attempt.peak_bytes)
    return {name: float(value) for name, value in zip(BUILT_IN, measured, strict=True) if value is not None}


def complete(job: Job, attempt: Attempt, found: Mapping[str, float]) -> Reading:
    """The job's metrics in its order, given those that the output holds."""
    values, measured = dict[str, float](), built_in(attempt)
    for name, metric in job.metrics.items():
        if metric.file or metric.by:
            values |= {each: value for each, value in found.items() if job.owner(each) == name}
        elif metric.pattern is not None:
            values[name] = found[name]
        elif name in measured:
            values[name] = measured[name]
        else:
            return f"metric {name} is missing: it was not measured; on a Slurm node that takes GNU time", {}
    return None, values


def _of_metrics(keys: Mapping[str, Any], fields: tuple[str, ...]) -> dict[str, list[Any]]:
    return {name: [each.get(field) for field in fields] for name, each in keys.get("metrics", {}).items()}


class _Edit(NamedTuple):
    """How today's judging keys differ from those of an earlier definition."""

    reads_alike: bool
    bounds_alike: bool
    unread: Search  # in a run that the earlier one found no fault with
    job: Job  # held, so that no other job gets its id


class Readings:
    def __init__(self, campaign: Campaign, ledger: Reader) -> None:
        self._folder = campaign.folder
        self._ledger = ledger
        self._definitions = ledger.definitions()
        self._edits: dict[tuple[int, str], _Edit] = {}  # by the id of a cell's job, and a definition
        self.found: dict[int, Reading | None] = {}  # by attempt: what `output.read` gave; None without a log

    def to_read(
        self, cell: Cell, attempt: Attempt, thorough: bool = False
    ) -> tuple[str, str, Search, bool] | None:
        """The arguments for `output.read`, unless the ledger already holds all that today's keys look for.

        If `thorough`, that includes what an earlier release may have missed in the log.
        """
        job, edit, faulty = cell.spec, self._edit(cell, attempt), attempt.fault in _OF_OUTPUT
        misread = attempt.reread and (job.names_benchmarks or (thorough and (job.reject or faulty)))
        # The ledger has only the last of a pattern's matches, and other bounds may judge the rest otherwise.
        if thorough and job.minds_every_match and (attempt.reread or not edit.bounds_alike):
            misread = True
        if faulty and not edit.bounds_alike:
            misread = True
        if edit.reads_alike and attempt.fault != Fault.UNREAD and not misread:
            return None
        search = search_for(job) if faulty or misread else edit.unread
        paths = self._folder.log(attempt.id), self._folder.output(attempt.id)
        return (*paths, search, True) if any(search) else None

    def of(self, cell: Cell, attempt: Attempt, thorough: bool = False) -> Reading | None:
        """The reading of a run that `is_sample`, or None if that cannot be told any more without running it again."""
        job, faulty = cell.spec, attempt.fault in _OF_OUTPUT
        found: Reading | None = (None, {})
        if arguments := self.to_read(cell, attempt, thorough):
            if attempt.id not in self.found:
                try:
                    self.found[attempt.id] = output.read(*arguments)
                except FileNotFoundError:
                    self.found[attempt.id] = None
            found = self.found[attempt.id]
        is_stored = self._edit(cell, attempt).reads_alike and attempt.fault != Fault.UNREAD
        if is_stored and (not arguments or found is None):
            return (attempt.reason, {}) if faulty else (None, attempt.values)
        if found is None or found[0]:
            return found
        if faulty and job.check:
            return None  # its check never ran
        again = {*arguments[2].files, *arguments[2].patterns} if arguments else set()
        kept = {name: value for name, value in attempt.values.items() if job.owner(name) not in again}
        unmeasured, values = complete(job, attempt, kept | found[1])
        return None if unmeasured else (None, values)

    def values(self, cell: Cell, attempt: Attempt) -> dict[str, float]:
        """The run's values, with those of the built-in metrics, declared or not."""
        _, values = self.of(cell, attempt) or (None, {})
        measured = built_in(attempt)
        return {name: measured[name] for name in measured if name not in cell.spec.metrics} | values

    def today(self, cell: Cell, attempt: Attempt) -> Attempt:
        """An attempt at today's commands, as today's keys would have recorded it."""
        if not attempt.is_sample:
            return attempt
        edit = self._edit(cell, attempt)
        if edit.reads_alike and edit.bounds_alike and not (attempt.reread and cell.spec.names_benchmarks):
            return attempt
        if (reading := self.of(cell, attempt)) is None:
            return attempt
        reason, values = reading
        fault = Fault.OUTPUT if reason else None
        if edit.bounds_alike and attempt.fault == Fault.BOUNDS and not reason:
            reason, fault = attempt.reason, Fault.BOUNDS  # it may be its set's
        elif not reason and not attempt.trial and (reason := bounds.breach_of_run(cell.spec, values)):
            fault = Fault.BOUNDS
        return msgspec.structs.replace(
            attempt,
            outcome="failed" if fault else "passed",
            reason=reason,
            fault=fault,
            final=bool(fault),
            metrics=msgspec.json.encode(values).decode() if values else None,
        )

    def _edit(self, cell: Cell, attempt: Attempt) -> _Edit:
        if (edit := self._edits.get((id(cell.spec), attempt.definition))) is None:
            if attempt.definition not in self._definitions:
                self._definitions = self._ledger.definitions()
            old, new = self._definitions[attempt.definition], judging_keys(cell.spec)
            patterns = all(old.get(kind, []) == new[kind] for kind in ("expect", "reject"))
            edit = self._edits[id(cell.spec), attempt.definition] = _Edit(
                patterns and _of_metrics(old, _ORIGIN) == _of_metrics(new, _ORIGIN),
                _bounds(old) == _bounds(new),
                search_for(cell.spec, old),
                cell.spec,
            )
        return edit


def _bounds(keys: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The bounds of each metric that has some. `judge`, the last of their keys, is none by itself."""
    found = _of_metrics(keys, _BOUNDS).items()
    return {name: own for name, own in found if any(each is not None for each in own[:-1])}
