"""The srun commands that start a supervisor on Slurm's nodes."""

import argparse
import os
import re
import subprocess
from collections.abc import Sequence

from outlast._remote.engines import Engine, supervisor_command

# With any of these, the user has said how much of a node an agent is to have.
_CPU_OPTIONS = re.compile(r"-c.*|-s|--(cpus-per-task|cpus-per-gpu|exclusive|oversubscribe)(=.*)?")
_GPU_OPTIONS = re.compile(r"-G.*|--(gres|gpus|gpus-per-\w+|tres-per-task)(=.*)?")
# In an allocation, srun would take these for its own options. They describe the whole job, or the caller's step.
_INHERITED = re.compile(
    r"(SLURM|SRUN)_(GPUS?|GRES|STEP_GRES|TRES|CPUS_PER|CPU_BIND|MEM|NTASKS|NPROCS|DISTRIBUTION|HINT"
    r"|THREADS_PER_CORE|EXACT|EXCLUSIVE|OVERCOMMIT|LABELIO|STD(IN|OUT|ERR)MODE)(_\w+)?"
)
_ONE_NODE = ["srun", "--nodes=1", "--job-name=outlast-agent", "--export=ALL"]


class SlurmError(Exception):
    """The nodes cannot be had as asked. The message says why."""


def in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def jobs(count: int, options: Sequence[str], python: str) -> list[Engine]:
    """A job for each node, so that each starts when it can, and is lost alone."""
    # One task is the default. Asking for it beside --exclusive would give the step a single CPU.
    size = (
        ["--ntasks=1", "--ntasks-per-node=1"]
        if any(map(_CPU_OPTIONS.fullmatch, options))
        else ["--exclusive"]
    )
    command = [*_ONE_NODE, *size, *options, *supervisor_command(python)]
    return [Engine(f"Slurm node {node + 1} of {count}", command, names_itself=True) for node in range(count)]


def steps(count: int | None, options: Sequence[str], python: str) -> list[Engine]:
    """A step on `count` nodes of this process's allocation, or on all, with everything that the job has there."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-w", "--nodelist")
    parser.add_argument("-x", "--exclude")
    try:
        chosen, options = parser.parse_known_args(options)
    except argparse.ArgumentError as error:
        raise SlurmError(str(error)) from None
    gpus = gpus_by_node(os.environ["SLURM_JOB_ID"])
    nodes = _host_names(chosen.nodelist) if chosen.nodelist else list(gpus)
    if strangers := [node for node in nodes if node not in gpus]:
        raise SlurmError(f"{strangers[0]} is not in this allocation")
    excluded = _host_names(chosen.exclude) if chosen.exclude else []
    nodes = [node for node in nodes if node not in excluded]
    if len(nodes) < (count or 1):
        left = " to choose from" if len(nodes) < len(gpus) else ""
        raise SlurmError(f"it asks for {count or 'all'} nodes, but this allocation has {len(nodes)}{left}")

    # The caller may itself be a step, which holds a node's CPUs and hands down its binding to them.
    ours = [*_ONE_NODE, "--ntasks=1", "--overlap", "--cpu-bind=none"]
    if not any(map(_CPU_OPTIONS.fullmatch, options)):
        ours.append("--whole")
    unset = dict.fromkeys(filter(_INHERITED.fullmatch, os.environ))
    engines = []
    for node in nodes[:count]:
        own_gpus = (
            [] if any(map(_GPU_OPTIONS.fullmatch, options)) else _gpu_request(gpus[node], min(gpus.values()))
        )
        command = [*ours, f"--nodelist={node}", *own_gpus, *options, *supervisor_command(python)]
        engines.append(Engine(node, command, environment=unset))
    return engines


def _gpu_request(count: int, fewest: int) -> list[str]:
    """The options for a step on a node where the job has `count` GPUs, and `fewest` on its poorest node.

    A step that asks for none repeats the job's request, such as four in all, or one for each task.
    """
    # Slurm 22.05 refuses a --gres beyond the poorest node's. In 24.11, a step with --gpus may wait for ever.
    if count > fewest and _scontrol("--version").split()[-1] < "23":
        return [f"--gpus={count}"]
    return [f"--gres=gpu:{count}"] if count else []


def gpus_by_node(job: str) -> dict[str, int]:
    """A job's nodes in Slurm's order, with the number of GPUs that it has on each."""
    # The id of an array or a heterogeneous job also lists its other members.
    records = _scontrol("--details", "show", "job", job).split("\n\n")
    own = next((record for record in records if record.lstrip().startswith(f"JobId={job} ")), "")
    found: dict[str, int] = {}
    for nodes, resources in re.findall(
        r"^\s+Nodes=(\S+) CPU_IDs=\S* Mem=\S*(?: GRES=(.*))?", own, re.MULTILINE
    ):
        counts = re.findall(r"(?:^|,)gpu:(?:[^:,]+:)?([0-9]+)(?=[(,]|$)", resources.strip())
        found |= dict.fromkeys(_host_names(nodes), sum(map(int, counts)))
    if not found:
        raise SlurmError(f"job {job}, which SLURM_JOB_ID names, has no nodes; has it ended?")
    return found


def _host_names(hostlist: str) -> list[str]:
    """The names in a list such as `n[1-3],m7`."""
    return (
        [hostlist] if re.fullmatch(r"[\w.-]+", hostlist) else _scontrol("show", "hostnames", hostlist).split()
    )


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError as error:
        raise SlurmError(f"cannot run scontrol: {error.strerror}") from None
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise SlurmError(f"scontrol {' '.join(arguments)}: {said}")
    return done.stdout.decode(errors="replace")
