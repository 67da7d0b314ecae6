"""What to say to Slurm's programs, and what their answers mean. No I/O."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from outlast._campaign.backends.interface import Command, Output

_COLUMNS = "JobArrayID:|,Name:|,State:|,exit_code:|,Reason:|,Partition:"
# Without --all, jobs in hidden partitions are left out. No ids are named, as one unknown id is an error.
SQUEUE = ("squeue", "-h", "--me", "--all", "--states=all", "-O", _COLUMNS)
SINFO = ("sinfo", "--noheader", "--all", "--format=%P|%l")
SACCT = ("sacct", "--noheader", "--parsable2", "--allocations", "--format=JobIDRaw,JobName,State,ExitCode")

ENDED_BY_ITSELF = frozenset({"COMPLETED", "FAILED"})
MAY_BE_REQUEUED = frozenset({"NODE_FAIL", "PREEMPTED", "BOOT_FAIL"})
FINAL = ENDED_BY_ITSELF | MAY_BE_REQUEUED | {"CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY"}
REVOKED = "REVOKED"  # in a federation, the record that a job leaves behind when another cluster runs it
STARTED = frozenset({"RUNNING", "COMPLETING"})

_FOREIGN = ("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SACCT_", "SALLOC_", "SRUN_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")  # how to reach the cluster at all

# Each would make something other than one job that runs the wrapper, or keep sbatch from returning.
_UNUSABLE = {"--array": "-a", "--wait": "-W", "--wrap": None, "--test-only": None, ":": None}

_SUBMITTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", re.MULTILINE)
_QUOTA = re.compile(r"(Max|Grp)Submit")
_UNCLEAR = re.compile(
    r"timed out|unable to contact|zero bytes|temporarily un|standby mode|(send|receive) fail"
    r"|connection (fail|refused|reset)|transport endpoint|unexpected message|authentication (error|cred)"
    r"|munge \w+ failed|submissions disabled|inactive or drain|I/O error writing|create job record",
    re.IGNORECASE,
)
_MISCONFIGURED = re.compile(
    r"establish a configuration source|process configuration file|unrecognized option|invalid job format",
    re.IGNORECASE,
)
_WRONG_IN_THIS_PARTITION = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|(Account|QOS)NotAllowed|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+"
)
_NO_NODES = re.compile(r"ReqNodeNotAvail|Nodes required for job|NodeDown|Partition(Down|Inactive)")
_NODE = re.compile(r"^(\S+)\|(\w+)\|(\S+)\|(.*)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Row:
    """A job as squeue or sacct lists it."""

    job_id: str
    name: str
    state: str
    status: int = 0
    signal: int = 0
    reason: str = ""
    partition: str = ""


def scrubbed(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment without the variables that would hide our jobs, or tie them to an enclosing allocation."""
    return {
        name: value for name, value in environment.items() if name in _KEPT or not name.startswith(_FOREIGN)
    }


def job_name(token: str) -> str:
    return "outlast-" + token.removeprefix("outlast-")


def option(options: Sequence[str], long: str, short: str | None) -> str | None:
    """The last value given for an option of sbatch, however it is spelled. None if it is not there."""
    value = None
    for word, following in zip(options, [*options[1:], ""], strict=False):
        if word in (long, short):
            value = following
        elif word.startswith(f"{long}="):
            value = word.partition("=")[2]
        elif short and word.startswith(short):
            value = word.removeprefix(short)
    return value


def cluster_of(options: Sequence[str]) -> str | None:
    return option(options, "--clusters", "-M") or option(options, "--cluster", None)


def objection(options: Sequence[str]) -> str | None:
    """Why a job with these options could not be followed, if so."""
    for long, short in _UNUSABLE.items():
        if option(options, long, short) is not None:
            return f"sbatch's `{long}` cannot be used in options: an attempt is one plain batch job"
    cluster = cluster_of(options) or ""
    if "," in cluster or cluster == "all":
        return f"sbatch's `--clusters` must name one cluster, not `{cluster}`"
    return None


def backstop_minutes(timeout: float) -> int:
    """Slurm's limit for a job that the wrapper ends after `timeout` seconds.

    The margin for starting up never passes a round number: `timeout = "1h"` must fit a one-hour partition.
    """
    return min(math.ceil((timeout + 30) / 60), 5 * math.ceil(timeout / 300))


def request(command: Command, limits: Mapping[str, float]) -> list[str]:
    """The options that say what a job needs. `limits` has each partition's longest time, as `parse_sinfo` gives it."""
    ours = command.sbatch_request
    if command.timeout and option(command.options, "--time", "-t") is None:
        parts = 1 + bool(command.setup) + bool(command.teardown)
        minutes: float = backstop_minutes(parts * command.timeout + command.setup_allowance)
        # All that the partition allows will do, as long as the run itself could reach its timeout.
        partitions = (option(command.options, "--partition", "-p") or "").split(",")
        longest = (limits.get(name, math.inf) for name in partitions)
        allowed = [limit for limit in longest if 60 * limit >= command.timeout]
        ours.append(f"--time={min([minutes, *allowed]):.0f}")
    return [*ours, *command.options]


def sbatch_options(command: Command, request: Sequence[str]) -> list[str]:
    """All of sbatch's options. Of two that conflict the later wins, so what outlast relies on comes last."""
    return [
        *request,
        "--no-requeue",
        "--parsable",
        f"--job-name={job_name(command.token)}",
        # The wrapper redirects: here, `%` would expand even in the names of folders.
        "--output=/dev/null",
        "--error=/dev/null",
    ]


def submitted_id(output: Output) -> str | None:
    """The id of the job that sbatch made. Sites wrap it in scripts that print banners, so any line may have it."""
    ids = _SUBMITTED.findall(output.stdout)
    return ids[-1] if ids and output.status == 0 else None


def submit_failure(output: Output) -> Literal["quota", "unclear", "refused"]:
    if _QUOTA.search(output.stderr):
        return "quota"
    died = output.status is None or output.status < 0
    return "unclear" if died or _UNCLEAR.search(output.stderr) else "refused"


def is_misconfigured(output: Output) -> bool:
    """Whether squeue failed in a way that no waiting mends."""
    return output.status in (126, 127) or bool(_MISCONFIGURED.search(output.stderr))


def has_no_accounting(output: Output) -> bool:
    return output.status in (126, 127) or "accounting storage is disabled" in output.stderr


def complaint(program: str, output: Output) -> str:
    """A failed program's own words, on one line."""
    if output.status is None:
        return f"{program} did not answer in time"
    lines = (output.stderr.strip() or output.stdout.strip()).splitlines()
    words = [re.sub(rf"^{program}: (error: )?", "", line).strip() for line in lines[-5:]]
    return f"{program}: {'; '.join(filter(None, words)) or f'exit status {output.status}':.500}"


def can_never_start(row: Row) -> bool:
    # Each partition has its own limits, QOS and associations, and Slurm shows the objection of one even while
    # another would take the job.
    objection = "," not in row.partition and _WRONG_IN_THIS_PARTITION.fullmatch(row.reason)
    return row.state == "PENDING" and bool(objection or row.reason == "DependencyNeverSatisfied")


def may_lack_nodes(row: Row) -> bool:
    """Whether to ask if a pending job's nodes are down. Slurm gives the same reasons for reserved or busy nodes."""
    return bool(_NO_NODES.match(row.reason))


def node_query(options: Sequence[str], partition: str) -> list[str]:
    """The sinfo command that lists the nodes which a job could use, for `dead_nodes`."""
    named = option(options, "--nodelist", "-w")
    which = ["--all", f"--nodes={named}"] if named else [f"--partition={partition}"]
    return ["sinfo", "--noheader", "--Node", "--format=%N|%a|%t|%f", *which]


def is_down(state: str) -> bool:
    """Whether a node in this state of sinfo's, long or short, takes no job until somebody mends it."""
    return state.startswith(("down", "drain", "drng", "fail")) or state.endswith("*")


def dead_nodes(options: Sequence[str], listing: str) -> list[str]:
    """The nodes that are down or drained, if a job with these options cannot start without one of them."""
    constraint = option(options, "--constraint", "-C") or ""
    features = set(constraint.split("&")) if re.fullmatch(r"[\w.&-]+", constraint) else set()
    usable: dict[str, bool] = {}
    for node, partition_state, state, has in _NODE.findall(listing):
        if features <= set(has.strip().split(",")):
            is_dead = is_down(state) or partition_state in ("down", "inact")
            usable[node] = usable.get(node, False) or not is_dead
    dead = [node for node in usable if not usable[node]]
    return dead if option(options, "--nodelist", "-w") or len(dead) == len(usable) else []


def parse_squeue(text: str) -> list[Row]:
    rows = []
    for line in text.splitlines():
        fields = [field.strip() for field in line.split("|")]
        if len(fields) >= 5:
            job_id, name, state, code, reason, partition, *_ = *fields, ""
            rows.append(Row(job_id, name, state, *_exit_code(code), reason=reason, partition=partition))
    return rows


def parse_sinfo(text: str) -> dict[str, float]:
    """The time limit of each partition that has one, in minutes. The default partition is also listed as ""."""
    limits: dict[str, float] = {}
    pattern = r"^(\S+?)(\*?)\|(?:([0-9]{1,5})-)?(?:([0-9]{1,5}):)?([0-9]{1,5}):[0-9]{2} *$"
    for name, is_default, days, hours, minutes in re.findall(pattern, text, re.MULTILINE):
        limits[name] = 1440 * int(days or 0) + 60 * int(hours or 0) + int(minutes)
        if is_default:
            limits[""] = limits[name]
    return limits


def parse_sacct(text: str) -> list[Row]:
    rows = []
    for line in text.splitlines():
        fields = [field.strip() for field in line.split("|")]
        if len(fields) == 4:
            job_id, name, state, code = fields
            # The state may read "CANCELLED by 1000".
            rows.append(Row(job_id, name, state.partition(" ")[0], *_exit_code(code)))
    return rows


def _exit_code(text: str) -> tuple[int, int]:
    """The exit status and the signal. sacct has `3:0`, and so has squeue from 23.02; before, a wait status."""
    status, colon, signal = text.partition(":")
    return (_number(status), _number(signal)) if colon else (_number(text) >> 8 & 0xFF, _number(text) & 0x7F)


def _number(text: str) -> int:
    return int(text) if re.fullmatch(r"\d{1,10}", text) else 0
