"""What types cannot say about a campaign file: names, patterns, and keys that need each other."""

import graphlib
import math
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping

from outlast._campaign.config.job import NODE, Job, shell_words, variable_suffix
from outlast._campaign.config.metrics import BOUND_KEYS, BUILT_IN, Metric
from outlast._campaign.config.parse import Mistake, nearest
from outlast._campaign.config.spec import SCHEDULERS, Partition, Reference, Site, Spec
from outlast._campaign.config.values import listed

MOST_CELLS = 1_000_000

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,99}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LABEL = re.compile(r"[^\s+*-]\S*")
_ONLY_FOR_RUNS = (
    "setup teardown services check expect reject metrics ladder warmup results"
    " each_node interleave repeats partition options idle"
)
_DEFAULTS = Job()


def check(spec: Spec) -> list[str]:
    """Raise the file's first `Mistake`, or else return the jobs' names, each after those that it needs."""
    _check_names("jobs", spec.jobs)
    if spec.source:
        _check_names("source.companions", spec.source.companions)
    cells = 0
    for name, job in spec.jobs.items():
        _check_job(f"jobs.{name}", job)
        cells += math.prod(map(len, job.written_axes.values())) if job.matrix or not job.include else 0
        cells += len(job.include)
        if cells > MOST_CELLS:
            raise Mistake(f"jobs.{name}.matrix", f"a campaign may have at most {MOST_CELLS:,} cells")
        for need in job.needed:
            if need.job not in spec.jobs:
                raise Mistake(f"jobs.{name}.needs", f"unknown job `{need.job}`{nearest(need.job, spec.jobs)}")
    graph = {name: [need.job for need in job.needed] for name, job in spec.jobs.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise Mistake(f"jobs.{cycle[0]}.needs", f"a cycle: {' needs '.join(cycle)}") from None


def check_site(site: Site) -> None:
    """Check the tables that a campaign file and a site file both may have."""
    _check_partitions(site.partitions)
    for name, environment in site.environments.items():
        if not _LABEL.fullmatch(name):
            raise Mistake(f"environments.{name}", "a name has no spaces, and does not start with +, - or *")
        _check_variables(f"environments.{name}.env", environment.env)
        for feature in environment.features:
            if not _LABEL.fullmatch(feature):
                cause = f"{feature!r}: a feature has no spaces, and does not start with +, - or *"
                raise Mistake(f"environments.{name}.features", cause)
    for index, entry in enumerate(site.references):
        if all(getattr(entry, field) is None for field in BOUND_KEYS):
            raise Mistake(f"references[{index}]", f"needs one of {', '.join(BOUND_KEYS)}")
        _check_bounds(f"references[{index}]", entry)
    for index, expected in enumerate(site.expected_failures):
        _compile(f"expected_failures[{index}].match", expected.match)


def _check_partitions(partitions: Mapping[str, Partition]) -> None:
    if "local" in partitions and partitions["local"].scheduler != "local":
        raise Mistake("partitions.local.scheduler", "`local` is this machine; give the cluster another name")
    for name, partition in partitions.items():
        key, scheduler = f"partitions.{name}", partition.scheduler
        if scheduler not in SCHEDULERS:
            raise Mistake(f"{key}.scheduler", f"{scheduler!r} is none of {', '.join(SCHEDULERS)}")
        if SCHEDULERS[scheduler].has_hosts:
            _check_hosts(key, partition)
            continue
        only_elsewhere = ("options", "max_pending") if scheduler == "local" else ()
        for field in ("hosts", "python", "folder", "lost_after", *only_elsewhere):
            if getattr(partition, field):
                raise Mistake(f"{key}.{field}", f"means nothing to the scheduler {scheduler!r}")


def _check_hosts(key: str, partition: Partition) -> None:
    if not partition.hosts:
        raise Mistake(f"{key}.hosts", "needs at least one host")
    if partition.options:
        cause = 'is for sbatch; put those of ssh before the host, as in "-p 2222 box"'
        raise Mistake(f"{key}.options", cause)
    if partition.lost_after is not None and partition.lost_after < 1:
        raise Mistake(f"{key}.lost_after", "is at least 1s")
    for host in partition.hosts:
        try:
            if not shlex.split(host) or "\0" in host:
                raise ValueError("it is no host's name")
        except ValueError as error:
            raise Mistake(f"{key}.hosts", f"{host!r}: {error}") from None


def _check_names(key: str, names: Iterable[str]) -> None:
    spelled: dict[str, str] = {}
    for name in names:
        if not _NAME.fullmatch(name):
            raise Mistake(f"{key}.{name}", "a name is up to 100 ASCII letters, digits, `_` and `-`")
        if (other := spelled.setdefault(variable_suffix(name), name)) != name:
            raise Mistake(f"{key}.{name}", f"would share its variables with `{other}`; rename one")


def _check_job(key: str, job: Job) -> None:
    if not job.build and not job.run:
        raise Mistake(key, "a job has `build`, `run` or both")
    for name, cause in useless_keys(job).items():
        raise Mistake(f"{key}.{name}", cause)
    _check_names(f"{key}.services", job.services)
    try:
        if not shell_words(job):
            raise ValueError("is empty")
    except ValueError as error:
        raise Mistake(f"{key}.shell", str(error)) from None
    _check_axes(key, job)
    _check_variables(f"{key}.env", job.env)
    for index, rung in enumerate(job.ladder):
        _check_variables(f"{key}.ladder[{index}].env", rung.env)
        if index + 1 < len(job.ladder) and not (rung.timeout or job.timeout):
            raise Mistake(f"{key}.ladder[{index}]", "has no timeout, so the next rung could never run")
    for name in ("expect", "reject"):
        for pattern in listed(getattr(job, name)):
            _compile(f"{key}.{name}", pattern)
    for name, metric in job.metrics.items():
        _check_origin(f"{key}.metrics.{name}", name, metric)
        _check_metric(f"{key}.metrics.{name}", metric)
    _check_precision(key, job)
    if job.max_log is not None and job.max_log < 1000:
        raise Mistake(f"{key}.max_log", 'is a size of at least 1kB, such as "10MB"')
    for pattern in listed(job.results):
        _check_in_output(f"{key}.results", pattern, "*.xml")


def useless_keys(job: Job) -> dict[str, str]:
    """The keys that the job sets and that could do nothing, with whatever site file, and why."""
    builds = job.build or job.listed_axes  # a lister's command is a build
    causes: dict[str, str] = {}
    if not job.run:
        causes |= dict.fromkeys(_ONLY_FOR_RUNS.split(), "applies to `run`, which this job lacks")
        if not job.cleanup and not job.listed_axes:
            causes["timeout"] = "applies to `run`, which this job lacks; a build has `build_timeout`"
    elif job.partition == "local":
        causes["options"] = "is for sbatch, and this job has no `partition`"
    if not builds:
        keys = ["build_partition", "build_options", *([] if job.cleanup else ["build_timeout"])]
        causes |= dict.fromkeys(keys, "applies to `build`, which this job lacks")
    elif job.build_partition == "local":
        causes["build_options"] = "is for sbatch, and this job has no `build_partition`"
    if job.idle is None:
        causes["idle_timeout"] = "is the limit for `idle`, which is missing"
    return {name: cause for name, cause in causes.items() if getattr(job, name) != getattr(_DEFAULTS, name)}


def _check_in_output(key: str, path: str, example: str) -> None:
    if path.startswith(("/", "$")) or ".." in path.split("/"):
        raise Mistake(key, f"is a path below $OUTLAST_OUTPUT, such as `{example}`")


def _check_precision(key: str, job: Job) -> None:
    if job.precision is None:
        if job.max_repeats:
            raise Mistake(f"{key}.max_repeats", "is the limit for `precision`, which is missing")
    elif not 0 < job.precision < 1:
        raise Mistake(f"{key}.precision", "is a fraction between 0 and 1: 0.02 asks for ±2%")
    elif not job.declared_metrics:
        raise Mistake(f"{key}.precision", "needs a metric, such as `metrics.wall_time = {}`")
    elif job.most_repeats < job.repeats:
        raise Mistake(f"{key}.max_repeats", "is less than `repeats`")


def _check_axes(key: str, job: Job) -> None:
    _check_variables(f"{key}.matrix", job.matrix)
    for axis, values in job.written_axes.items():
        if not values:
            raise Mistake(f"{key}.matrix.{axis}", "an axis needs at least one value")
    for index, extra in enumerate(job.include):
        _check_variables(f"{key}.include[{index}]", extra)
    owners = _check_fields(key, job)
    implied = [NODE] if job.each_node else []
    if NODE in implied and NODE in job.axes:
        raise Mistake(f"{key}.each_node", f"makes the axis `{NODE}`, which the job has already")
    known = [*job.matrix, *owners, *implied]
    for index, match in enumerate(job.exclude):
        if not match:
            raise Mistake(f"{key}.exclude[{index}]", "is empty, and would match every cell")
        _check_known(f"{key}.exclude[{index}]", match, known)
    axes = [*job.axes, *implied]
    if job.breaker:
        _check_known(f"{key}.breaker.axis", [job.breaker.axis], axes)
    _check_known(f"{key}.chart", charted := [*filter(None, [job.chart.x]), *listed(job.chart.series)], axes)
    for axis in charted:
        if charted.count(axis) > 1:
            raise Mistake(f"{key}.chart", f"names `{axis}` twice")


def _check_known(key: str, axes: Iterable[str], known: list[str]) -> None:
    for axis in axes:
        if axis not in known:
            raise Mistake(key, f"unknown axis `{axis}`{nearest(axis, known)}")


def _check_fields(key: str, job: Job) -> dict[str, str]:
    """Check the axis values that are tables. Returns the axis that each field belongs to."""
    owners: dict[str, str] = {}
    for axis, value in job.written_values:
        for field in value.fields or ():
            _check_variables(f"{key}.matrix.{axis}", [field])
            if owners.setdefault(field, axis) != axis or (field != axis and field in job.axes):
                cause = f"the field `{field}` is a variable of another axis too"
                raise Mistake(f"{key}.matrix.{axis}", cause)
    return owners


def _check_variables(key: str, names: Iterable[str]) -> None:
    for name in names:
        if not _VARIABLE.fullmatch(name):
            cause = "is no variable name: use ASCII letters, digits and `_`, no digit first"
            raise Mistake(f"{key}.{name}", cause)
        if name.startswith("OUTLAST_"):
            raise Mistake(f"{key}.{name}", "names that start with OUTLAST_ are outlast's own")


def _check_origin(key: str, name: str, metric: Metric) -> None:
    if (metric.key or metric.benchmark) and not metric.file:
        raise Mistake(key, "`key` and `benchmark` are places in `file`, which is missing")
    for field in ("decimal", "by", "pick"):
        if getattr(metric, field) and metric.pattern is None:
            raise Mistake(f"{key}.{field}", "is for `pattern`, which is missing")
    if metric.key and metric.benchmark:
        raise Mistake(key, "has `key` or `benchmark`, not both")
    if metric.pattern is not None:
        if metric.file:
            raise Mistake(key, "has `pattern` or `file`, not both")
        if not (pattern := _compile(f"{key}.pattern", metric.pattern)).groups:
            raise Mistake(f"{key}.pattern", r"needs a group around the number, as in 'ops=(\S+)'")
        if metric.by and (metric.by == "value" or not {metric.by, "value"} <= pattern.groupindex.keys()):
            by = "KEY" if metric.by == "value" else metric.by
            raise Mistake(f"{key}.by", rf"needs two named groups, as in '(?P<{by}>\S+) (?P<value>\S+)'")
    elif metric.file:
        _check_in_output(f"{key}.file", metric.file, "result.json")
    elif name not in BUILT_IN:
        raise Mistake(key, f"needs a `pattern` or a `file`, unless it is one of {', '.join(BUILT_IN)}")


def _check_metric(key: str, metric: Metric) -> None:
    if not 0 <= metric.matters < 1:
        raise Mistake(f"{key}.threshold", "is a fraction from 0 up to 1: 0.05 is 5%")
    if metric.reference is None and (metric.lower is not None or metric.upper is not None):
        raise Mistake(key, "`lower` and `upper` are fractions of `reference`, which is missing")
    _check_bounds(key, metric)


def _check_bounds(key: str, metric: Metric | Reference) -> None:
    if metric.min is not None and metric.max is not None and metric.min > metric.max:
        raise Mistake(f"{key}.min", "is above `max`, so no value could pass")
    if (metric.lower or 0) > 0:
        raise Mistake(f"{key}.lower", "is at most 0: -0.1 allows 10% below the reference")
    if (metric.upper or 0) < 0:
        raise Mistake(f"{key}.upper", "is at least 0: 0.1 allows 10% above the reference")


def _compile(key: str, pattern: str) -> re.Pattern[str]:
    if "\b" in pattern:
        raise Mistake(key, r"in double quotes TOML reads \b as a backspace; put the pattern in single quotes")
    try:
        # Python warns of `[[:digit:]]`, and then matches something else.
        with warnings.catch_warnings(action="error"):
            return re.compile(pattern)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        raise Mistake(key, f"{pattern!r} is not a Python regular expression: {error}") from None
