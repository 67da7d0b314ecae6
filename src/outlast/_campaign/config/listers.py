"""Axes whose values come from a command.

Each gets a job of its own, `JOB.AXIS`, whose build is that command. Its cells, the listers, have the job's other axes
and its needs. So a listing is timed out, tried again and blocked as any cell is, and one that fails fails the sweep.
"""

from collections.abc import Iterable

from outlast._campaign.config.job import NODE, Job, Listed, Need, is_posix_shell, shell_words
from outlast._campaign.config.parse import Mistake
from outlast._campaign.config.spec import Spec
from outlast._campaign.config.templates import names_in, with_env
from outlast._campaign.config.values import Timeout, listed

_LONGEST_LIST = 10_000_000  # bytes


def add_listers(spec: Spec, order: Iterable[str]) -> list[str]:
    """Add the listers' jobs to `spec`. Returns `order`, which has each job after its needs, with those in it."""
    listers: dict[str, str] = {}  # by job
    after_listed: set[str] = set()
    ordered, made = [], {}
    for name in order:
        job = spec.jobs[name]
        if job.each_node:
            job.matrix = {**job.matrix, NODE: Listed(command="uname -n")}
        for need in job.needed:
            if need.job in listers or need.job in after_listed:
                after_listed.add(name)
            if need.job in listers:
                _check_need(name, job, need, spec.jobs[need.job])
                where = {axis: need.where[axis] for axis in spec.jobs[need.job].matrix if axis in need.where}
                job.needs = [*job.needs, Need(job=listers[need.job], where=where)]
        if job.listed_axes:
            axis = _check_listed(name, job, spec, name in after_listed)
            listers[name] = f"{name}.{axis}"
            made[listers[name]] = _node_lister(job) if job.each_node else _lister(job, axis)
            ordered.append(listers[name])
        ordered.append(name)
    every = spec.jobs | made
    spec.jobs = {each: every[each] for name in spec.jobs for each in (listers.get(name), name) if each}
    return ordered


def read_values(path: str, most: int) -> list[str]:
    """The values that a lister printed. A `ValueError` says why they are unusable, in words after "the command"."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            content = file.read(_LONGEST_LIST + 1)
    except FileNotFoundError:
        content = b""
    if len(content) > _LONGEST_LIST:
        raise ValueError("printed more than 10 MB")
    try:
        lines = content.decode("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError("printed a value that is not UTF-8") from None
    values = list(dict.fromkeys(line.removesuffix("\r") for line in lines if line.strip()))
    if not values:
        raise ValueError("printed nothing")
    if b"\0" in content:
        raise ValueError("printed a NUL character; give one value a line")
    if len(values) > most:
        raise ValueError(f"printed more than {most:,} values")
    return values


def _check_need(name: str, job: Job, need: Need, needed: Job) -> None:
    for axis in needed.listed_axes.keys() & {*job.axes, *need.where}:
        cause = f"cannot join on `{axis}`, which `{need.job}` takes from a command"
        raise Mistake(f"jobs.{name}.needs", cause)


def _check_listed(name: str, job: Job, spec: Spec, needs_listed: bool) -> str:
    axis, *others = job.listed_axes
    key = f"jobs.{name}.matrix.{axis}"
    if others:
        raise Mistake(key, f"only one axis of a job may come from a command, and `{others[0]}` does too")
    if needs_listed:
        raise Mistake(key, "cannot come from a command, since an axis of a job that this one needs does")
    if axis in names_in(job.partition) | names_in(job.build_partition):
        raise Mistake(key, "comes from a command, so it cannot choose the partition")
    for need in job.needed:
        if axis in spec.jobs[need.job].axes and axis not in need.where:
            raise Mistake(key, f"comes from a command, so it cannot be shared with `{need.job}`")
    return axis


def _lister(job: Job, axis: str) -> Job:
    """The job that lists an axis. It has all of the job's settings that do not depend on that axis."""
    env = {name: value for name, value in job.env.items() if axis not in names_in(value.text)}
    lacking = [axis, *job.env.keys() - env.keys()]

    def is_known(template: str) -> bool:
        return names_in(template).isdisjoint(lacking)

    lister = Job(
        matrix=dict(job.written_axes),
        exclude=[match for match in job.exclude if axis not in match],
        needs=list(job.needs),
        build=job.listed_axes[axis].script,
        environments=job.environments,
        prepare=list(filter(is_known, listed(job.prepare))),
        env=env,
        workdir=job.workdir if is_known(job.workdir) else ".",
        inputs=job.inputs,
        build_timeout=job.build_timeout or job.timeout,
        max_log=job.max_log,
        max_tries=job.max_tries,
        build_partition=job.build_partition,
        build_options=list(filter(is_known, job.build_options)),
    )
    if is_posix_shell(shell_words(job)):
        lister.shell = job.shell
    return lister


def _node_lister(job: Job) -> Job:
    """The job that lists the nodes. It runs here and needs nothing, so that every sweep sees today's nodes."""
    return Job(
        matrix=dict(job.written_axes),
        exclude=[match for match in job.exclude if NODE not in match],
        environments=job.environments,
        each_node=True,
        build=job.listed_axes[NODE].script,
        build_timeout=Timeout(120),
        max_tries=job.max_tries,
        partition=job.partition,
        options=[with_env(option, job.env) for option in job.options],
    )
