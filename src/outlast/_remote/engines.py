"""The commands that start a supervisor on a machine."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# With any of these, the user has said how much of a node a job is to have.
_SIZES = re.compile(r"-c.*|-s|--(cpus-per-task|cpus-per-gpu|exclusive|oversubscribe)(=.*)?")
_PLACES = re.compile(r"-w.*|--nodelist(=.*)?")


class Engine(NamedTuple):
    name: str  # of the machine, for messages
    command: list[str]
    names_itself: bool = False  # the engine chooses the machine, so its name is known once it has answered


def _supervisor(python: str) -> list[str]:
    # No word needs quoting, so a prefix may run them as they are or hand them to a shell.
    return [python, "-P", "-m", "outlast._remote.supervisor"]


def prefix(words: Sequence[str], python: str) -> Engine:
    return Engine(shlex.join(words) or "this machine", [*words, *_supervisor(python)])


def ssh(words: Sequence[str], python: str) -> Engine:
    """`words` are ssh's options, if any, and then the host."""
    *options, host = words
    # The remote shell is to expand a leading ~, and nothing else.
    command = re.sub(r"^'~/", "~/'", shlex.join(_supervisor(python)))
    return Engine(host, ["ssh", "-T", *options, "--", host, command])


def allocated_nodes(environment: Mapping[str, str]) -> int | None:
    """The size of the Slurm allocation that this process is in, if it is in one."""
    nodes = environment.get("SLURM_JOB_NUM_NODES") or environment.get("SLURM_NNODES") or ""
    return int(nodes) if environment.get("SLURM_JOB_ID") and nodes.isdecimal() else None


def srun(nodes: int, in_allocation: bool, options: Sequence[str], python: str) -> list[Engine]:
    """One srun for each node, so that each starts when it can, and is lost alone."""
    sized = any(map(_SIZES.fullmatch, options))
    one_task = ["--ntasks=1", "--ntasks-per-node=1"]
    if in_allocation:
        # The caller may itself be a step, which holds a node's CPUs and hands down its binding to them.
        share = [*one_task, "--overlap", "--cpu-bind=none", *["--whole"] * (not sized)]
    else:
        # One task is the default. Asking for it beside --exclusive would give the step a single CPU.
        share = one_task if sized else ["--exclusive"]
    placed = in_allocation and not any(map(_PLACES.fullmatch, options))
    ours = ["--nodes=1", "--job-name=outlast-agent", "--export=ALL", *share]
    return [
        Engine(
            f"Slurm node {node + 1} of {nodes}",
            ["srun", *ours, *[f"--relative={node}"] * placed, *options, *_supervisor(python)],
            names_itself=True,
        )
        for node in range(nodes)
    ]
