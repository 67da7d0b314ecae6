"""The campaign file as types. msgspec validates against them, and derives the JSON Schema from them."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct

from outlast._system.quantities import parse_amount, parse_duration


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


class Number(float):
    """A TOML float that remembers its spelling, so that `python = [3.10]` does not become 3.1."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "Number":
        number = cls(text)
        number.text = text.replace("_", "")
        return number


class Duration(float):
    """A length of time, in seconds."""


class Timeout(Duration):
    """A time limit. One that names a variable is endless until a cell gives that variable a value."""

    template = ""


class Amount(float):
    """An amount of a resource: a count, or bytes."""


class Value:
    """A value of an axis or of a variable. Commands see `text`, and two values are equal if that is."""

    __slots__ = ("fields", "plain", "text")

    def __init__(self, raw: str | bool | int | Number) -> None:
        self.fields: dict[str, Value] | None = None  # if it is a table
        self.plain: str | bool | int | float = raw
        if isinstance(raw, Number):
            self.text = raw.text
            self.plain = float(raw) if math.isfinite(raw) else raw.text
        else:
            self.text = str(raw).lower() if isinstance(raw, bool) else str(raw)

    @classmethod
    def of_table(cls, fields: dict[str, "Value"]) -> Self:
        value = cls(f"{{{','.join(f'{name}={fields[name].text}' for name in sorted(fields))}}}")
        value.fields = fields
        return value


class AxisValue(Value):
    """A value of an axis, which may be a table."""

    __slots__ = ()


Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Script = Annotated[str, Meta(min_length=1)]
Values = Mapping[str, Value]
AxisValues = dict[str, AxisValue]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Table(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Environment(Table):
    """A set of compilers and libraries, which jobs ask for by name or by feature."""

    prepare: Annotated[str | list[str], _help("Shell lines before each command.")] = []
    env: Values = {}
    features: list[str] = []


class Partition(Table):
    """A place where commands run."""

    scheduler: Annotated[str, Meta(extra_json_schema={"enum": list(SCHEDULERS)})] = "local"
    max_jobs: Annotated[
        Count | None, _help("Commands at once: the usable CPUs, 8 on Slurm, the hosts' slots.")
    ] = None
    resources: Annotated[dict[str, Amount], _help("Totals that the jobs' `uses` share.")] = {}
    options: Annotated[list[str], _help("Given to sbatch.")] = []
    prepare: Annotated[str | list[str], _help("Shell lines before each command.")] = []
    environments: Annotated[list[str] | None, _help("Those that it offers: by default, all.")] = None
    max_pending: Annotated[Duration | None, _help("A job queued for longer is cancelled and lost.")] = None
    hosts: Annotated[list[Script] | dict[str, Count], _help("For ssh: names, or each one's slots.")] = []
    python: Annotated[Script | None, _help("The hosts' interpreter that has outlast.")] = None
    folder: Annotated[
        Script | None, _help("The campaign's folder on hosts that do not share the state folder.")
    ] = None
    lost_after: Annotated[Duration | None, _help("A host that is silent for so long is down: 30s.")] = None

    @property
    def host_slots(self) -> dict[str, int]:
        return self.hosts if isinstance(self.hosts, dict) else Counter(self.hosts)

    @property
    def slots(self) -> int | None:
        """How many commands may run at once, or None for as many as this machine has CPUs."""
        return self.max_jobs or SCHEDULERS[self.scheduler].max_jobs or sum(self.host_slots.values()) or None


# What every run measures, with its unit. These are metrics that need no pattern.
BUILT_IN = {"wall_time": "s", "cpu_time": "s", "peak_memory": "bytes"}
SERVICE_METRICS = ("cpu_time", "peak_memory")  # each service's, as `NAME_cpu_time`
ENVIRONMENT = "environment"  # the axis of a job with `environments`
NODE = "node"  # the axis of a job with `each_node`
LISTED_VALUES = "values"  # the file in a lister's $OUTLAST_OUTPUT
SERVICES = "services"  # the folder in a run's $OUTLAST_OUTPUT
PEER_KEYS = ("node", "host", "rank")  # values of `by` whose keys should all measure alike
THRESHOLD = 0.05
BOUND_KEYS = ("reference", "lower", "upper", "min", "max")
Pick = Literal["first", "last", "least", "greatest", "median"]

TIME_UNIT = re.compile(r"[nuµμm]?s(ecs?)?|(nano|micro|milli)?seconds?|min(utes?)?")
RATE_UNIT = re.compile(r".*/ ?s(ec|econd)?")
SIZE_UNIT = re.compile(r"bytes?|[kKMGT]?i?B")


class Metric(Table):
    """A number to take from each run. One named wall_time, cpu_time or peak_memory needs no pattern or file."""

    pattern: Annotated[
        str | None, _help("A regular expression: the first group of its last match is the value.")
    ] = None
    by: Annotated[
        Script | None,
        _help("A named group of the pattern. Each text that it matches has a `value` of its own."),
    ] = None
    pick: Annotated[Pick | None, _help("Which of several matches counts.")] = None
    file: Annotated[Script | None, _help("A file in $OUTLAST_OUTPUT that holds the value.")] = None
    key: Annotated[
        Script | None, _help("A path in that file, such as a.b. A benchmark tool's needs none.")
    ] = None
    benchmark: Annotated[Script | None, _help("Of those in a benchmark tool's file, only this one.")] = None
    decimal: Annotated[Literal[".", ","] | None, _help("The decimal mark in what the pattern matches.")] = (
        None
    )
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    threshold: Annotated[Number | None, _help("The least change that matters: 0.05 by default.")] = None
    reference: Number | None = None
    lower: Annotated[Number | None, _help("A fraction of the reference: -0.1 allows 10% less.")] = None
    upper: Annotated[Number | None, _help("A fraction of the reference: 0.1 allows 10% more.")] = None
    min: Annotated[Number | None, _help("The least value that passes.")] = None
    max: Annotated[Number | None, _help("The greatest value that passes.")] = None
    judge: Annotated[Literal["each", "median"], _help("What must be within the bounds.")] = "each"

    @property
    def names_benchmarks(self) -> bool:
        """Whether it takes every benchmark in a tool's file, each under its own name."""
        return bool(self.file) and not (self.key or self.benchmark)

    @property
    def has_keys(self) -> bool:
        """Whether it gives several values, each named `NAME:KEY`."""
        return bool(self.by) or self.names_benchmarks

    @property
    def for_keys(self) -> Mapping[str, "Metric"]:
        """The metric as it judges those keys that have references of their own."""
        return {}

    @property
    def bounded(self) -> bool:
        return self.bounds != (-math.inf, math.inf) or any(each.bounded for each in self.for_keys.values())

    @property
    def minds_every_match(self) -> bool:
        """Whether a match of its pattern that is not the last must be within the bounds too."""
        return self.pattern is not None and self.pick is None and self.bounded

    @property
    def matters(self) -> float:
        return THRESHOLD if self.threshold is None else self.threshold

    @property
    def direction(self) -> Literal["higher", "lower"] | None:
        """Which way is better: as the file says, or as its one bound or its unit leaves no doubt of."""
        if self.better:
            return self.better
        has_floor, has_ceiling = map(math.isfinite, self.bounds)
        if has_floor != has_ceiling:
            return "higher" if has_floor else "lower"
        if TIME_UNIT.fullmatch(self.unit) or SIZE_UNIT.fullmatch(self.unit):
            return "lower"
        return "higher" if RATE_UNIT.fullmatch(self.unit) else None

    def is_worse(self, old: float, new: float) -> bool:
        return self.direction == ("lower" if new > old else "higher")

    @property
    def bounds(self) -> tuple[float, float]:
        least = -math.inf if self.min is None else float(self.min)
        most = math.inf if self.max is None else float(self.max)
        if self.reference is not None and self.lower is not None:
            least = max(least, self.reference + self.lower * abs(self.reference))
        if self.reference is not None and self.upper is not None:
            most = min(most, self.reference + self.upper * abs(self.reference))
        return least, most


class KeyedMetric(Metric):
    """A metric of which some keys have references of their own. No file holds one: `[[references]]` make it."""

    own: dict[str, Metric] = {}

    @property
    def for_keys(self) -> Mapping[str, Metric]:
        return self.own


class UndeclaredMetric(Metric):
    """A service's metric that the job has not named. It is recorded and shown, but not compared by default."""


class Reference(Table):
    """Bounds for one metric of some cells."""

    metric: Annotated[Script, _help("A metric, or one of its keys, as in `latency:1024`.")]
    cells: Annotated[Script | list[Script], _help("As --select takes them.")] = "*"
    reference: Number | None = None
    lower: Number | None = None
    upper: Number | None = None
    min: Number | None = None
    max: Number | None = None


class ExpectedFailure(Table):
    """Cells that are known to fail."""

    cells: Annotated[Script | list[Script], _help("As --select takes them.")]
    reason: Script
    match: Annotated[str, _help("A pattern that outlast's reason for the failure must match.")] = ""


class Service(Table):
    """A server that is started before each run, and ended after it."""

    command: Annotated[Script, _help("It stays in the foreground, and listens on $OUTLAST_PORT_<NAME>.")]
    ready: Annotated[Script | None, _help("Tried until it succeeds. By default, the port must listen.")] = (
        None
    )
    timeout: Annotated[Duration | None, _help("How long it may take to get ready: 1m by default.")] = None
    cpus: Annotated[Count | None, _help("Cores of its own.")] = None

    @property
    def patience(self) -> float:
        return self.timeout or 60.0


class Rung(Table):
    """One way to run a cell. Only a timeout moves on to the next."""

    timeout: Timeout | None = None
    env: Values = {}


class Breaker(Table):
    """Sets a value of `axis` aside for the sweep once `after` of its cells have failed in a row."""

    axis: str
    after: Count = 3


class Need(Table):
    """A needed job, with the axes in `where` fixed instead of joined."""

    job: str
    where: AxisValues = {}


class Listed(Table):
    """An axis whose values a command prints, one a line, once the job's needs have passed."""

    command: Script

    @property
    def script(self) -> str:
        return f'exec > "$OUTLAST_OUTPUT/{LISTED_VALUES}"\n{self.command}'


class ChartAxes(Table):
    """How a report draws a job's metrics."""

    x: Annotated[str | None, _help("The axis that goes across.")] = None
    series: Annotated[str | list[str], _help("Axes whose values share a chart.")] = []


class Job(Table):
    """Commands, and the matrix of cells to run them for."""

    matrix: Annotated[
        dict[str, list[AxisValue] | Listed], _help("Axes, which commands see as variables.")
    ] = {}
    exclude: Annotated[list[AxisValues], _help("Cells that match one of these are left out.")] = []
    include: Annotated[list[AxisValues], _help("Further cells.")] = []
    environments: Annotated[
        list[Script], _help('Names, or features such as "+mpi": the axis `environment`.')
    ] = []
    each_node: Annotated[bool, _help("A cell for each node of the partition: the axis `node`.")] = False
    needs: Annotated[list[str | Need], _help("Jobs whose cells must pass first, joined on shared axes.")] = []

    build: Annotated[Script | None, _help("Once per cell.")] = None
    run: Annotated[Script | None, _help("Once per repeat.")] = None
    setup: Annotated[Script | None, _help("Before each run. What it starts lives until the run ends.")] = None
    teardown: Annotated[Script | None, _help("After each run.")] = None
    services: dict[str, Service] = {}
    check: Annotated[Script | None, _help("Judges each run, whose output is in $OUTLAST_LOG.")] = None
    cleanup: Annotated[Script | None, _help("Once the cell and all that need it have passed.")] = None
    keep: Annotated[bool, _help("Keep the scratch folder after a pass.")] = False
    shell: Annotated[str | list[str], _help("A program, or a program and its flags.")] = "/bin/sh -ec"
    prepare: Annotated[str | list[str], _help("Shell lines before each of the job's commands.")] = []
    env: Values = {}
    workdir: str = "."
    inputs: Annotated[list[Script], _help("Globs of files whose contents are part of the definition.")] = []

    expect: Annotated[str | list[str], _help("Patterns that a line of the output must match.")] = []
    reject: Annotated[str | list[str], _help("Patterns that no line of the output may match.")] = []
    metrics: dict[str, Metric] = {}
    chart: ChartAxes = msgspec.field(default_factory=ChartAxes)
    results: Annotated[Script | list[Script], _help("Globs of JUnit files in $OUTLAST_OUTPUT.")] = []
    skip_exit: Annotated[
        Annotated[int, Meta(ge=1, le=255)] | None, _help("The exit status of a build or run that is skipped.")
    ] = None

    repeats: Annotated[Count, _help("Passing runs wanted.")] = 1
    precision: Annotated[
        Number | None, _help("Repeat until each metric's median is known to within this fraction.")
    ] = None
    max_repeats: Annotated[Count | None, _help("The limit for `precision`: 100 by default.")] = None
    warmup: Annotated[
        int, Meta(ge=0, le=1_000_000), _help("Runs before the repeats, which give no samples.")
    ] = 0
    interleave: Annotated[bool, _help("The cells take turns, a repeat at a time, in a shuffled order.")] = (
        False
    )
    timeout: Timeout | None = None
    build_timeout: Timeout | None = None
    max_log: Annotated[Amount | None, _help("A longer log keeps its start and its end.")] = None
    ladder: list[Rung] = []
    retries: Annotated[
        int, Meta(ge=0), _help("Retries at the end of the sweep, with nothing else running.")
    ] = 0
    max_tries: Annotated[Count, _help("Failures in a row after which a cell is left alone.")] = 4
    breaker: Breaker | None = None

    partition: str = "local"
    options: Annotated[list[str], _help("Given to sbatch for runs.")] = []
    build_partition: str = "local"
    build_options: Annotated[list[str], _help("Given to sbatch for builds.")] = []
    exclusive: Annotated[bool, _help("Runs have the machine to themselves.")] = False
    cpus: Annotated[Count | None, _help("Cores that a run has to itself.")] = None
    uses: Annotated[dict[str, Amount], _help("Amounts of the partition's `resources`.")] = {}
    idle: Annotated[
        Amount | None, _help("Before a local run, wait until at most this many cores are busy.")
    ] = None
    idle_timeout: Annotated[Duration | None, _help("How long to wait for that: 1h by default.")] = None

    def __post_init__(self) -> None:
        for name, metric in self.metrics.items():
            if not metric.unit and metric.pattern is None and metric.key is None:
                metric.unit = "s" if metric.file else BUILT_IN.get(name, "")

    @property
    def passes_wanted(self) -> int:
        """The fewest passing attempts at its main stage that complete a cell."""
        return self.repeats if self.run else 1

    @property
    def axes(self) -> list[str]:
        """The axes of the matrix, and those that only `include` has."""
        return list(dict.fromkeys([*self.matrix, *(axis for extra in self.include for axis in extra)]))

    @property
    def listed_axes(self) -> dict[str, Listed]:
        return {axis: values for axis, values in self.matrix.items() if isinstance(values, Listed)}

    @property
    def written_axes(self) -> dict[str, list[AxisValue]]:
        return {axis: values for axis, values in self.matrix.items() if isinstance(values, list)}

    @property
    def most_repeats(self) -> int:
        return self.max_repeats or max(self.repeats, 100)

    @property
    def bounded(self) -> bool:
        return any(metric.bounded for metric in self.metrics.values())

    @property
    def declared_metrics(self) -> list[str]:
        return [name for name in self.metrics if self.declares(name)]

    def declares(self, name: str) -> bool:
        return not isinstance(self.metrics.get(name), UndeclaredMetric)

    @property
    def minds_every_match(self) -> bool:
        return any(metric.minds_every_match for metric in self.metrics.values())

    @property
    def names_benchmarks(self) -> bool:
        return any(metric.names_benchmarks for metric in self.metrics.values())

    @property
    def rung_metric(self) -> str | None:
        """The name under which the rung that a run passed on is followed like a metric, if there is a ladder."""
        if len(self.ladder) < 2:
            return None
        return "ladder rung" if "rung" in self.metrics else "rung"

    def metric(self, name: str) -> Metric | None:
        """The metric that gives values of this name, such as `NAME:BENCHMARK`. A built-in one need not be declared."""
        if name in self.metrics:
            return self.metrics[name]
        if name == self.rung_metric:
            return Metric(better="lower")
        if (own := self.owner(name)) is not None:
            return self.metrics[own].for_keys.get(name[len(own) + 1 :], self.metrics[own])
        return Metric(unit=BUILT_IN[name]) if name in BUILT_IN and self.run else None

    def owner(self, name: str) -> str | None:
        """The name in `metrics` of the metric that gives values of this name."""
        if name in self.metrics:
            return name
        keyed = (own for own, metric in self.metrics.items() if metric.has_keys)
        return next((own for own in keyed if name.startswith(f"{own}:")), None)

    def unit(self, name: str) -> str:
        return metric.unit if (metric := self.metric(name)) else ""

    @property
    def envs(self) -> dict[str, Values]:
        """The job's `env` and each rung's, by their keys in the file."""
        return {"env": self.env} | {f"ladder[{n}].env": rung.env for n, rung in enumerate(self.ladder)}

    @property
    def needed(self) -> list[Need]:
        return [Need(job=need) if isinstance(need, str) else need for need in self.needs]


class Repository(Table):
    """A git repository to follow."""

    repo: Annotated[Script, _help("A URL, or a path from the campaign file's folder.")]
    branch: Annotated[Script | None, _help("By default, the repository's HEAD.")] = None


class Source(Repository):
    """The git repository under test."""

    companions: dict[str, Repository] = {}


Notable = Literal["failed", "recovered", "slower", "bisected", "finished"]


class Notify(Table):
    """A command that is told of events."""

    command: Script
    on: list[Notable] = msgspec.field(default_factory=lambda: ["failed", "recovered", "slower", "bisected"])
    timeout: Annotated[Duration | None, _help("For the command: 1m by default.")] = None


class Site(Table, kw_only=True):
    """What one machine or cluster offers, and what is expected of it."""

    partitions: dict[str, Partition] = {}
    environments: dict[str, Environment] = {}
    references: list[Reference] = []
    expected_failures: list[ExpectedFailure] = []


class Spec(Site, kw_only=True):
    """An outlast campaign."""

    jobs: Annotated[dict[str, Job], Meta(min_length=1)]
    defaults: Annotated[Job | None, _help("Keys that all jobs share.")] = None
    source: Source | None = None
    notify: Notify | None = None


def texts(values: Values) -> dict[str, str]:
    return {name: value.text for name, value in values.items()}


def listed(patterns: str | list[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def variable_suffix(name: str) -> str:
    """How a job or a companion is spelled in the names of variables."""
    return name.upper().replace("-", "_")


def decode_custom(kind: type, raw: Any) -> Any:
    if kind is AxisValue and isinstance(raw, dict) and raw:
        return AxisValue.of_table({name: decode_custom(Value, each) for name, each in raw.items()})
    if issubclass(kind, Value) and isinstance(raw, str | int | Number):
        return kind(raw)
    if issubclass(kind, Value):
        raise TypeError("Expected a string, a number or a boolean")
    if isinstance(raw, bool) or not isinstance(raw, int | Number | str):
        raise TypeError(f"Expected a {'duration' if kind is Timeout else kind.__name__.lower()}")
    text = raw.text if isinstance(raw, Number) else str(raw)
    if kind is Timeout and "$" in text:
        timeout = Timeout(math.inf)
        timeout.template = text
        return timeout
    if issubclass(kind, Duration):
        return kind(parse_duration(text))
    if kind is Amount:
        return Amount(parse_amount(text))
    if isinstance(raw, str) or not math.isfinite(float(text)):
        raise ValueError("Expected a finite number")
    return Number.parse(text)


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
