"""A program that lists the nodes which a job's sbatch options allow, for `each_node`.

It prints a name on each line and, for a node that takes no job now, a tab and why.
"""

import os
import re
import subprocess
import sys
from collections.abc import Collection, Sequence

from outlast._campaign.backends.slurm import dialect
from outlast._campaign.config.nodes import OPTIONS

FORMAT = "--format=%N|%P|%a|%T|%f|%E"

_NEVER_STARTED = ("inval", "future", "unknown")
_RESERVED = ("maint", "reserved")


def troubles(options: Sequence[str], listing: str) -> dict[str, str]:
    """From what sinfo printed: each node that the options allow, and why it takes no job, or nothing if it does."""
    in_default_partition = dialect.option(options, "--partition", "-p") is None
    has_reservation = dialect.option(options, "--reservation", None)
    out_of_use = _NEVER_STARTED if has_reservation else _NEVER_STARTED + _RESERVED
    constraint = dialect.option(options, "--constraint", "-C") or ""
    found: dict[str, str] = {}
    for fields in (line.strip().split("|", 5) for line in listing.splitlines()):
        if len(fields) < 6:
            continue
        node, partition, partition_state, state, features, reason = fields
        is_elsewhere = in_default_partition and not partition.endswith("*")
        if is_elsewhere or not _meets(features.split(","), constraint):
            continue
        trouble = ""
        # A `$` marks a node that is busy, but in a reservation for maintenance.
        if dialect.is_down(state) or ("maint" if state.endswith("$") else state).startswith(out_of_use):
            trouble = state.replace("*", " and not responding")
            if reason not in ("", "none"):
                trouble += f" ({' '.join(reason.split())})"
        elif partition_state != "up":
            trouble = f"in partition {partition.rstrip('*')}, which is {partition_state}"
        found[node] = found.get(node, trouble) and trouble  # one partition that can use it is enough
    return found


def _meets(features: Collection[str], constraint: str) -> bool:
    """Whether the features meet a constraint. As in Slurm, `&` and `|` are read from left to right."""
    if not re.fullmatch(r"[\w.&|,-]*", constraint):
        sys.exit(f"each_node understands features joined by & and |, but not --constraint={constraint}")
    meets = True
    for operator, feature in re.findall(r"([&|,]?)([\w.-]+)", constraint):
        meets = (meets or feature in features) if operator == "|" else (meets and feature in features)
    return meets


def _ask(*argv: str) -> str:
    env = {
        name: value for name, value in dialect.scrubbed(os.environ).items() if not name.startswith("SINFO_")
    }
    try:
        return subprocess.check_output(argv, env=env, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"cannot list the nodes: {error}") from None


def main() -> None:
    options = os.environ[OPTIONS].split("\n")
    cluster = [f"--clusters={name}"] if (name := dialect.cluster_of(options)) else []
    sinfo = ["sinfo", "--noheader", "--Node", *cluster]

    def named(nodes: str) -> set[str]:
        return set(_ask(*sinfo, "--all", "--format=%N", f"--nodes={nodes}").split())

    partition = dialect.option(options, "--partition", "-p")
    found = troubles(options, _ask(*sinfo, FORMAT, f"--partition={partition}" if partition else "--all"))
    allowed = set(found)
    if nodelist := dialect.option(options, "--nodelist", "-w"):
        allowed &= named(nodelist)
    if excluded := dialect.option(options, "--exclude", "-x"):
        allowed -= named(excluded)
    if reservation := dialect.option(options, "--reservation", None):
        reserved = re.search(r"\bNodes=(\S+)", _ask("scontrol", *cluster, "show", "reservation", reservation))
        allowed &= named(reserved[1]) if reserved else set()
    found = {node: trouble for node, trouble in found.items() if node in allowed}
    if all(found.values()):
        why = "; ".join(f"{node} is {trouble}" for node, trouble in list(found.items())[:10])
        raise SystemExit(f"no node can be used: {why or 'none has this partition and these options'}")
    sys.stdout.writelines(f"{node}\t{trouble}\n" for node, trouble in found.items())


if __name__ == "__main__":
    main()
