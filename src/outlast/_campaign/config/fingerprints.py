"""What makes a cell the same cell as in an earlier sweep.

These digests are in every ledger: a change to how they are made would have users' cells run again.

A fingerprint covers what runs. How a run is judged has a digest of its own, whose change runs nothing.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.config.inputs import EXECUTABLE, Snapshot
from outlast._campaign.config.job import Job, Service, shell_words
from outlast._campaign.config.metrics import BOUND_KEYS, KeyedMetric, Metric
from outlast._campaign.config.values import listed, texts
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, FirstDefinition, RunBits
from outlast._system.grouping import grouped_by

_JUDGING = ("expect", "reject", "metrics")
# A metric's other keys came later, and count only where they are set, so that no stored digest changes.
_ALWAYS_DESCRIBED = ("pattern", "unit", "reference", "lower", "upper")


def digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=12).hexdigest()


class Fingerprints:
    """Each cell's fingerprint. All that does not depend on the commit is worked out once."""

    def __init__(
        self, campaign: Campaign, inputs: Snapshot, ledger: Reader, *, as_last_run: bool = False
    ) -> None:
        """With `as_last_run`, a job that has never run with this environment's variables keeps those it last had."""
        self.inputs = inputs
        self.other_variables: set[str] = set()  # those that differ here from the ones that were kept
        self._campaign, self._ledger, self._as_last_run = campaign, ledger, as_last_run
        self._definitions: dict[tuple[int, str, str], tuple[str, str]] = {}
        # Cells share a few variants of their job, which are known by their ids for as long as they are held here.
        self._specs = {id(cell.spec): cell.spec for cell in campaign.cells}
        self._judgings = {key: _judging(job) for key, job in self._specs.items()}
        self._what_runs: dict[str, dict[str, str]] = defaultdict(dict)  # by job, then by definition
        self._first = _first_definitions(ledger)
        self.to_save: list[FirstDefinition | RunBits] = []  # rows that a runner is to write
        self._cells = [""] * len(campaign.cells)
        groups: dict[Group, str] = {}
        for cell in campaign.needs_first:
            for group in cell.needs:
                if group not in groups:
                    groups[group] = digest(*sorted([self._cells[each.index] for each in group.cells]))
            needs = sorted([groups[group] for group in cell.needs]) if cell.needs else ()
            self._cells[cell.index] = digest(cell.id, self._runs(cell), *needs, *_beyond_id(cell))

    def of(self, cell: Cell, revision: str, trial: bool = False) -> str:
        """The cell's fingerprint at a revision. A bisection's trials have their own, so that they change no state."""
        own = self._cells[cell.index]
        return digest(own, revision, "trial" if trial else "") if revision else own

    def is_current(self, cell: Cell, attempt: Attempt) -> bool:
        """Whether the attempt ran what the cell and its needs run today, at whatever commit."""
        if bool(attempt.revision) != bool(self._campaign.spec.source):
            return False
        return attempt.fingerprint == self.of(cell, attempt.revision, bool(attempt.trial))

    def judging(self, cell: Cell) -> str:
        """The digest of the keys that judge the cell's runs. Empty if it has none."""
        return self._judgings[id(cell.spec)]

    def definition(self, cell: Cell) -> tuple[str, str]:
        """The digest and the JSON of the keys that can change the cell's result."""
        key = (id(cell.spec), cell.partition, cell.build_partition)
        if key not in self._definitions:
            keys = _without_empty(self._describe(cell))
            if "variables" in keys and (self._as_last_run or keys["variables"].keys() - os.environ.keys()):
                keys = _without_empty(keys | {"variables": self._last_variables(keys)})
            text = json.dumps(keys, sort_keys=True)
            self._definitions[key] = (digest(text), text)
        return self._definitions[key]

    def _runs(self, cell: Cell) -> str:
        """The digest of what runs, or of a `FirstDefinition` that ran the same, so that its results stay in use."""
        (whole, text), known = self.definition(cell), self._what_runs[cell.job]
        if whole not in known:
            known[whole] = _without_judging(json.loads(text))
            if rows := self._first.get((cell.job, known[whole])):
                row = max(rows, key=lambda row: (row.definition == whole, row.used))
                known[whole] = row.definition
                if row.used < (latest := max(each.used for each in rows)):
                    row.used = latest + 1  # so that the next edit to a bound stays with these results
                    self.to_save.append(row)
        return known[whole]

    def _last_variables(self, keys: Mapping[str, Any]) -> dict[str, str]:
        """The variables with which these commands last ran, unless they have ever run with the present ones."""
        own: dict[str, str] = keys["variables"]
        commands = _without_judging({**keys, "variables": None})
        known = {
            definition: each.get("variables", {})
            for definition, each in self._ledger.definitions().items()
            if _without_judging({**each, "variables": None}) == commands
        }
        if own in known.values() or not known or not (last := self._ledger.last_used(list(known))):
            return own
        if not self._as_last_run:
            # Only those that are not set here, without which the cells cannot run anyway.
            return own | {name: value for name, value in known[last].items() if name not in os.environ}
        self.other_variables.update(name for name in own if own[name] != known[last].get(name, own[name]))
        return dict(known[last])

    def _describe_inputs(self, job: str) -> dict[str, str]:
        """Digests of the job's inputs. Their run bits count only where they differ from those first seen."""
        if not (files := self.inputs.digests.get(job)):
            return {}
        contents = _digest_of({path: files[path].rstrip(EXECUTABLE) for path in files})
        bits = _digest_of(sorted(path for path in files if files[path].endswith(EXECUTABLE)))
        if (first := self._ledger.first_run_bits(contents)) is None:
            self.to_save.append(RunBits(contents, first := bits))
        return {"inputs": contents, "run_bits": "" if bits == first else bits}

    def _describe(self, cell: Cell) -> dict[str, Any]:
        job = cell.spec
        rungs = [texts(rung.env) for rung in job.ladder]
        # Only digests, since a value may be a secret.
        variables = {name: digest(ascii(os.environ.get(name))) for name in self._campaign.inherited(cell)}
        return {
            "build": job.build,
            "run": job.run,
            "setup": job.setup,
            "teardown": job.teardown,
            "services": {name: _describe_service(each) for name, each in job.services.items()},
            "cpus": job.cpus,
            "check": job.check,
            "results": sorted(listed(job.results)),
            "skip_exit": job.skip_exit,
            "cleanup": job.cleanup,
            "shell": shell_words(job),
            "workdir": job.workdir,
            "env": texts(job.env),
            "ladder": rungs if any(rungs) else None,
            **judging_keys(job),
            **self._describe_inputs(cell.job),
            "variables": variables,
            "prepare": listed(job.prepare),
            "options": job.options,
            "build_options": job.build_options,
            "partition": job.run and self._partition(cell.partition),
            "build_partition": job.build and self._partition(cell.build_partition),
            "local_prepare": (job.check or job.cleanup)
            and listed(self._campaign.partitions["local"].prepare),
        }

    def _partition(self, name: str) -> dict[str, Any]:
        partition = self._campaign.partitions[name]
        keys = {"scheduler": partition.scheduler, "options": partition.options}
        return {"name": name} | _without_empty(keys | {"prepare": listed(partition.prepare)})


class Scope(Struct, frozen=True):
    """What a cell shares with all that it needs."""

    fingerprints: Fingerprints
    revision: str
    trial: bool = False
    round: int | None = None
    shown: bool = True  # `status` moves to this revision; of several given to `run --at`, only to the last

    @property
    def uses_tries(self) -> bool:
        """Whether failures use up tries. Neither `soak` nor `bisect` gives up on a cell."""
        return not self.trial and self.round is None

    def fingerprint(self, cell: Cell) -> str:
        return self.fingerprints.of(cell, self.revision, self.trial)


def judging_keys(job: Job) -> dict[str, Any]:
    """The keys that judge the job's runs, as they are written in a definition."""
    metrics = {name: _describe_metric(metric) for name, metric in job.metrics.items()}
    return {"expect": sorted(listed(job.expect)), "reject": sorted(listed(job.reject)), "metrics": metrics}


def _beyond_id(cell: Cell) -> list[str]:
    """What the cell's id does not show: the fields of a named table, and that the cell cannot run."""
    found = [json.dumps(texts(each.fields), sort_keys=True) for each in cell.params.values() if each.fields]
    return [*sorted(found), "unavailable"] if cell.unavailable else sorted(found)


def _describe_service(service: Service) -> dict[str, Any]:
    return _without_empty({"command": service.command, "ready": service.ready, "cpus": service.cpus})


def _describe_metric(metric: Metric) -> dict[str, Any]:
    keys = asdict(metric)
    del keys["better"], keys["threshold"]  # they fail no run
    keys["own"] = {key: [getattr(it, each) for each in BOUND_KEYS] for key, it in metric.for_keys.items()}
    defaults = asdict(KeyedMetric())
    return {key: value for key, value in keys.items() if key in _ALWAYS_DESCRIBED or value != defaults[key]}


def _judging(job: Job) -> str:
    if not (keys := _without_empty(judging_keys(job))):
        return ""
    # Bounds judge a set once it is whole, so its size is part of how it is judged.
    size = [job.repeats, job.precision, job.max_repeats] if job.bounded else []
    return _digest_of([keys, size])


def _without_judging(keys: Mapping[str, Any]) -> str:
    return _digest_of({key: keys[key] for key in keys if key not in _JUDGING})


def _digest_of(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True))


def _first_definitions(ledger: Reader) -> dict[tuple[str, str], list[FirstDefinition]]:
    """The ledger's first definitions, by job and by the digest of what runs."""
    rows = ledger.first_definitions()
    definitions = ledger.definitions() if rows else {}
    return grouped_by(rows, lambda row: (row.job, _without_judging(definitions[row.definition])))


def _without_empty(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Drop empty values, so that a key added in a later release changes the digests of only those who use it."""
    return {key: value for key, value in keys.items() if value}
