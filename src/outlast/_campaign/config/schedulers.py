"""The schedulers that a partition can name. A new one is a folder in `backends`, and an entry here."""

from typing import NamedTuple


class Scheduler(NamedTuple):
    backend: str  # a module below `backends`, and its class; loaded when it is first used
    max_jobs: int | None = None  # by default; None for the slots of its hosts, or else this machine's CPUs
    has_hosts: bool = False  # it takes `hosts`, `python`, `folder` and `lost_after`


SCHEDULERS = {
    "local": Scheduler("local:LocalBackend"),
    "slurm": Scheduler("slurm.backend:SlurmBackend", max_jobs=8),
    "ssh": Scheduler("ssh.backend:SshBackend", has_hosts=True),
}
