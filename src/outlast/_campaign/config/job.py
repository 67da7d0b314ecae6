"""A job of the campaign file, and the tables within it, as types."""

import functools
import re
import shlex
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

from outlast._campaign.config.metrics import BUILT_IN, Metric, UndeclaredMetric
from outlast._campaign.config.values import (
    Amount,
    AxisValue,
    AxisValues,
    Count,
    Duration,
    Number,
    Script,
    Strings,
    Table,
    Timeout,
    Values,
    doc,
)

SERVICE_METRICS = ("cpu_time", "peak_memory")  # each service's, as `NAME_cpu_time`
ENVIRONMENT = "environment"  # the axis of a job with `environments`
NODE = "node"  # the axis of a job with `each_node`
LISTED_VALUES = "values"  # the file in a lister's $OUTLAST_OUTPUT
SERVICES = "services"  # the folder in a run's $OUTLAST_OUTPUT

_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")
_TAKES_SCRIPT = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_split = functools.cache(shlex.split)
_Status = Annotated[int, Meta(ge=1, le=255)]


class Service(Table):
    """A server that is started before each run, and ended after it."""

    command: Annotated[Script, doc("It stays in the foreground, and listens on $OUTLAST_PORT_<NAME>.")]
    ready: Annotated[Script | None, doc("Tried until it succeeds. By default, the port must listen.")] = None
    timeout: Annotated[Duration | None, doc("How long it may take to get ready: 1m by default.")] = None
    cpus: Annotated[Count | None, doc("Cores of its own.")] = None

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

    x: Annotated[str | None, doc("The axis that goes across.")] = None
    series: Annotated[Strings, doc("Axes whose values share a chart.")] = []


class Job(Table):
    """Commands, and the matrix of cells to run them for."""

    matrix: Annotated[dict[str, list[AxisValue] | Listed], doc("Axes, which commands see as variables.")] = {}
    exclude: Annotated[list[AxisValues], doc("Cells that match one of these are left out.")] = []
    include: Annotated[list[AxisValues], doc("Further cells.")] = []
    environments: Annotated[
        list[Script], doc('Names, or features such as "+mpi": the axis `environment`.')
    ] = []
    each_node: Annotated[bool, doc("A cell for each node of the partition: the axis `node`.")] = False
    needs: Annotated[list[str | Need], doc("Jobs whose cells must pass first, joined on shared axes.")] = []

    build: Annotated[Script | None, doc("Once per cell.")] = None
    run: Annotated[Script | None, doc("Once per repeat.")] = None
    setup: Annotated[Script | None, doc("Before each run. What it starts lives until the run ends.")] = None
    teardown: Annotated[Script | None, doc("After each run.")] = None
    services: dict[str, Service] = {}
    check: Annotated[Script | None, doc("Judges each run, whose output is in $OUTLAST_LOG.")] = None
    cleanup: Annotated[Script | None, doc("Once the cell and all that need it have passed.")] = None
    keep: Annotated[bool, doc("Keep the scratch folder after a pass.")] = False
    shell: Annotated[Strings, doc("A program, or a program and its flags.")] = "/bin/sh -ec"
    prepare: Annotated[Strings, doc("Shell lines before each of the job's commands.")] = []
    env: Values = {}
    workdir: str = "."
    inputs: Annotated[list[Script], doc("Globs of files whose contents are part of the definition.")] = []

    expect: Annotated[Strings, doc("Patterns that a line of the output must match.")] = []
    reject: Annotated[Strings, doc("Patterns that no line of the output may match.")] = []
    metrics: dict[str, Metric] = {}
    chart: ChartAxes = msgspec.field(default_factory=ChartAxes)
    results: Annotated[Script | list[Script], doc("Globs of JUnit files in $OUTLAST_OUTPUT.")] = []
    skip_exit: Annotated[_Status | None, doc("The exit status of a build or run that is skipped.")] = None

    repeats: Annotated[Count, doc("Passing runs wanted.")] = 1
    precision: Annotated[
        Number | None, doc("Repeat until each metric's median is known to within this fraction.")
    ] = None
    max_repeats: Annotated[Count | None, doc("The limit for `precision`: 100 by default.")] = None
    warmup: Annotated[
        int, Meta(ge=0, le=1_000_000), doc("Runs before the repeats, which give no samples.")
    ] = 0
    interleave: Annotated[bool, doc("The cells take turns, a repeat at a time, in a shuffled order.")] = False
    timeout: Timeout | None = None
    build_timeout: Timeout | None = None
    max_log: Annotated[Amount | None, doc("A longer log keeps its start and its end.")] = None
    ladder: list[Rung] = []
    retries: Annotated[
        int, Meta(ge=0), doc("Retries at the end of the sweep, with nothing else running.")
    ] = 0
    max_tries: Annotated[Count, doc("Failures in a row after which a cell is left alone.")] = 4
    breaker: Breaker | None = None

    partition: str = "local"
    options: Annotated[list[str], doc("Given to sbatch for runs.")] = []
    build_partition: str = "local"
    build_options: Annotated[list[str], doc("Given to sbatch for builds.")] = []
    exclusive: Annotated[bool, doc("Runs have the machine to themselves.")] = False
    cpus: Annotated[Count | None, doc("Cores that a run has to itself.")] = None
    uses: Annotated[dict[str, Amount], doc("Amounts of the partition's `resources`.")] = {}
    idle: Annotated[
        Amount | None, doc("Before a local run, wait until at most this many cores are busy.")
    ] = None
    idle_timeout: Annotated[Duration | None, doc("How long to wait for that: 1h by default.")] = None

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
    def written_values(self) -> list[tuple[str, AxisValue]]:
        """Each value in the matrix and in `include`, with its axis."""
        in_matrix = [(axis, value) for axis, own in self.written_axes.items() for value in own]
        return in_matrix + [pair for extra in self.include for pair in extra.items()]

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


def variable_suffix(name: str) -> str:
    """How a job or a companion is spelled in the names of variables."""
    return name.upper().replace("-", "_")


def is_lister(job: str) -> bool:
    return "." in job


def listed_job(job: str) -> str:
    """The job that this one lists for or, if it is no lister, itself."""
    return job.partition(".")[0]


def shell_words(job: Job) -> list[str]:
    """The arguments that go before a script. `bash -l` and `python3` get the flag that they lack."""
    words = _split(job.shell) if isinstance(job.shell, str) else job.shell
    if not words or _TAKES_SCRIPT.fullmatch(words[-1]):
        return words
    if is_posix_shell(words):
        return [*words, "-ec"]
    return [*words, "-c"] if len(words) == 1 else words


def is_posix_shell(words: Iterable[str]) -> bool:
    return any(word.rpartition("/")[2] in _SHELLS for word in words)


def is_shell(words: Iterable[str]) -> bool:
    """Whether it takes shell lines, as Python does not."""
    return any(word.rpartition("/")[2] in (*_SHELLS, "csh", "tcsh", "fish") for word in words)
