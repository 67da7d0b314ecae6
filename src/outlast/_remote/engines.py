"""The commands that start a supervisor on a machine."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# With any of these, the user has said how much of a node a job is to have.
_SIZES = re.compile(r"-c.*|-s|--(cpus-per-task|cpus-per-gpu|exclusive|oversubscribe)(=.*)?")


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
    ours = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--job-name=outlast-agent", "--export=ALL"]
    whole = not any(map(_SIZES.fullmatch, options))
    engines = []
    for node in range(nodes):
        # --overlap, since the caller may itself be a step that holds a node's CPUs.
        place = [f"--relative={node}", "--overlap"] if in_allocation else []
        place += ["--whole" if in_allocation else "--exclusive", "--cpu-bind=none"] * whole
        command = ["srun", *ours, *place, *options, *_supervisor(python)]
        engines.append(Engine(f"Slurm node {node + 1} of {nodes}", command, names_itself=True))
    return engines
