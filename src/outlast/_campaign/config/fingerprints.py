"""What makes a cell the same cell as in an earlier sweep.

These digests are in every ledger: a change to how they are made would have users' cells run again.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.config.inputs import Snapshot
from outlast._campaign.config.rules import shell_words
from outlast._campaign.config.spec import listed, texts


def digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=12).hexdigest()


class Fingerprints:
    """A cell's needs share its commit, so all that does not depend on the commit is worked out once."""

    def __init__(self, campaign: Campaign, inputs: Snapshot) -> None:
        self.inputs = inputs
        self._campaign = campaign
        self._definitions: dict[tuple[str, str, str], tuple[str, str]] = {}
        self._cells = [""] * len(campaign.cells)
        groups: dict[Group, str] = {}
        for cell in campaign.needs_first:
            for group in cell.needs:
                if group not in groups:
                    groups[group] = digest(*sorted([self._cells[each.index] for each in group.cells]))
            needs = sorted([groups[group] for group in cell.needs]) if cell.needs else ()
            self._cells[cell.index] = digest(cell.id, self.definition(cell)[0], *needs)

    def of(self, cell: Cell, revision: str, trial: bool = False) -> str:
        """A bisection's trials are apart from all other cells, so that they change no state."""
        own = self._cells[cell.index]
        return digest(own, revision, "trial" * trial) if revision else own

    def definition(self, cell: Cell) -> tuple[str, str]:
        """The digest and the JSON of the keys that can change the cell's result."""
        key = (cell.job, cell.partition, cell.build_partition)
        if key not in self._definitions:
            text = json.dumps(_without_empty(self._describe(cell)), sort_keys=True)
            self._definitions[key] = (digest(text), text)
        return self._definitions[key]

    def _describe(self, cell: Cell) -> dict[str, Any]:
        job = cell.spec
        rungs = [texts(rung.env) for rung in job.ladder]
        files = self.inputs.digests.get(cell.job)
        return {
            "build": job.build,
            "run": job.run,
            "check": job.check,
            "cleanup": job.cleanup,
            "shell": shell_words(job),
            "workdir": job.workdir,
            "env": texts(job.env),
            "ladder": rungs if any(rungs) else None,
            "expect": sorted(listed(job.expect)),
            "reject": sorted(listed(job.reject)),
            "metrics": {name: asdict(metric) for name, metric in job.metrics.items()},
            "inputs": files and digest(json.dumps(files, sort_keys=True)),
            "options": job.options,
            "build_options": job.build_options,
            "partition": job.run and self._partition(cell.partition),
            "build_partition": job.build and self._partition(cell.build_partition),
            "local_prepare": (job.check or job.cleanup) and self._campaign.partitions["local"].prepare,
        }

    def _partition(self, name: str) -> dict[str, Any]:
        partition = self._campaign.partitions[name]
        keys = {"scheduler": partition.scheduler, "options": partition.options, "prepare": partition.prepare}
        return {"name": name} | _without_empty(keys)


class Scope(Struct, frozen=True):
    """What a cell shares with all that it needs."""

    fingerprints: Fingerprints
    revision: str
    trial: bool = False
    round: int | None = None

    @property
    def uses_tries(self) -> bool:
        """Neither `soak` nor `bisect` gives up on a cell."""
        return not self.trial and self.round is None

    def fingerprint(self, cell: Cell) -> str:
        return self.fingerprints.of(cell, self.revision, self.trial)


def _without_empty(keys: Mapping[str, Any]) -> dict[str, Any]:
    """So that a key added in a later release changes the digests of only those who use it."""
    return {key: value for key, value in keys.items() if value}
