"""The campaign and site files as types. msgspec validates against them, and derives the JSON Schema from them."""

from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from outlast._campaign.config.job import Job
from outlast._campaign.config.values import (
    Amount,
    AxisValue,
    Count,
    Duration,
    Number,
    Script,
    Strings,
    Table,
    Timeout,
    Value,
    Values,
    doc,
)


class Scheduler(NamedTuple):
    """A scheduler that a partition can name. A new one is a folder in `backends`, and an entry below."""

    backend: str  # a module below `backends`, and its class; loaded when it is first used
    max_jobs: int | None = None  # by default; None for the slots of its hosts, or else this machine's CPUs
    has_hosts: bool = False  # it takes `hosts`, `python`, `folder` and `lost_after`


SCHEDULERS = {
    "local": Scheduler("local:LocalBackend"),
    "slurm": Scheduler("slurm.backend:SlurmBackend", max_jobs=8),
    "ssh": Scheduler("ssh.backend:SshBackend", has_hosts=True),
}


class Environment(Table):
    """A set of compilers and libraries, which jobs ask for by name or by feature."""

    prepare: Annotated[Strings, doc("Shell lines before each command.")] = []
    env: Values = {}
    features: list[str] = []


class Partition(Table):
    """A place where commands run."""

    scheduler: Annotated[str, Meta(extra_json_schema={"enum": list(SCHEDULERS)})] = "local"
    max_jobs: Annotated[
        Count | None, doc("Commands at once: the usable CPUs, 8 on Slurm, the hosts' slots.")
    ] = None
    resources: Annotated[dict[str, Amount], doc("Totals that the jobs' `uses` share.")] = {}
    options: Annotated[list[str], doc("Given to sbatch.")] = []
    prepare: Annotated[Strings, doc("Shell lines before each command.")] = []
    environments: Annotated[list[str] | None, doc("Those that it offers: by default, all.")] = None
    max_pending: Annotated[Duration | None, doc("A job queued for longer is cancelled and lost.")] = None
    hosts: Annotated[list[Script] | dict[str, Count], doc("For ssh: names, or each one's slots.")] = []
    python: Annotated[Script | None, doc("The hosts' interpreter that has outlast.")] = None
    folder: Annotated[
        Script | None, doc("The campaign's folder on hosts that do not share the state folder.")
    ] = None
    lost_after: Annotated[Duration | None, doc("A host that is silent for so long is down: 30s.")] = None

    @property
    def host_slots(self) -> dict[str, int]:
        return self.hosts if isinstance(self.hosts, dict) else Counter(self.hosts)

    @property
    def slots(self) -> int | None:
        """How many commands may run at once, or None for as many as this machine has CPUs."""
        return self.max_jobs or SCHEDULERS[self.scheduler].max_jobs or sum(self.host_slots.values()) or None


class Reference(Table):
    """Bounds for one metric of some cells."""

    metric: Annotated[Script, doc("A metric, or one of its keys, as in `latency:1024`.")]
    cells: Annotated[Script | list[Script], doc("As --select takes them.")] = "*"
    reference: Number | None = None
    lower: Number | None = None
    upper: Number | None = None
    min: Number | None = None
    max: Number | None = None


class ExpectedFailure(Table):
    """Cells that are known to fail."""

    cells: Annotated[Script | list[Script], doc("As --select takes them.")]
    reason: Script
    match: Annotated[str, doc("A pattern that outlast's reason for the failure must match.")] = ""


class Repository(Table):
    """A git repository to follow."""

    repo: Annotated[Script, doc("A URL, or a path from the campaign file's folder.")]
    branch: Annotated[Script | None, doc("By default, the repository's HEAD.")] = None


class Source(Repository):
    """The git repository under test."""

    companions: dict[str, Repository] = {}


Notable = Literal["failed", "recovered", "slower", "bisected", "finished"]


class Notify(Table):
    """A command that is told of events."""

    command: Script
    on: list[Notable] = msgspec.field(default_factory=lambda: ["failed", "recovered", "slower", "bisected"])
    timeout: Annotated[Duration | None, doc("For the command: 1m by default.")] = None


class Site(Table, kw_only=True):
    """What one machine or cluster offers, and what is expected of it."""

    partitions: dict[str, Partition] = {}
    environments: dict[str, Environment] = {}
    references: list[Reference] = []
    expected_failures: list[ExpectedFailure] = []


class Spec(Site, kw_only=True):
    """An outlast campaign."""

    jobs: Annotated[dict[str, Job], Meta(min_length=1)]
    defaults: Annotated[Job | None, doc("Keys that all jobs share.")] = None
    source: Source | None = None
    notify: Notify | None = None


def json_schema() -> dict[str, Any]:
    custom: dict[type, dict[str, Any]] = {
        Value: {"type": ["string", "number", "boolean"]},
        AxisValue: {"type": ["string", "number", "boolean", "object"]},
        Number: {"type": "number"},
        Timeout: {"type": ["string", "number"], "examples": [90, "5m", "$limit"]},
        Duration: {"type": ["string", "number"], "examples": [90, "1.5s", "5m", "1h30m"]},
        Amount: {"type": ["string", "number"], "examples": [4, "6GiB"]},
    }
    schema = msgspec.json.schema(Spec, schema_hook=custom.__getitem__)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
