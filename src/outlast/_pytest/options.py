"""The flags and ini keys. Runs in every pytest process, whether or not outlast is switched on."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

PLUGIN_NAME = "outlast-run"  # of the plugin that is registered once outlast is switched on
WATCHED_RUN = "outlast-watched-run"  # the name of a plugin that each run of --outlast-watch has
ON_EXIT = pytest.StashKey[Callable[[int], None]]()  # is given the exit status, once nothing can change it
NOTICE_AFTER = 30.0  # seconds, by default
RANK_INPUT = "outlast_rank"  # the key in `config.workerinput` of a worker that is a rank
# As the launchers of MPI number their processes, and count them. Slurm's come last: its allocations set them too.
MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")
MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

# name, metavar (None for a switch), help
FLAGS = [
    ("jobs", "N|auto", "workers at once (default: auto, as many as CPUs, memory and tests allow)"),
    (
        "threads",
        "N|auto",
        "threads of OpenMP and BLAS in each worker; auto divides the CPUs among the workers",
    ),
    ("recycle", "failure|always|never", "when to replace a worker (default: after a failure)"),
    ("max-rss", "SIZE", "replace a worker that has grown by this much (default: its share of free memory)"),
    ("batch-size", "N", "replace a worker after N tests"),
    ("timeout", "T", "limit for each attempt, set-up and teardown included; 0 means none"),
    ("collect-timeout", "T", "limit for importing each test file or conftest file; 0 means none"),
    ("memory-limit", "SIZE", "fail a test that grows by more than this, with its child processes"),
    ("retries", "N", "run failed tests again up to N times, one at a time on an idle machine"),
    ("fail-on-flaky", None, "exit 1 if a test passed only on a retry"),
    (
        "stress",
        "N|T",
        "repeat each test in fresh processes until one fails, N times or for a time such as 10m",
    ),
    ("quarantine", "FILE", "tests listed here run, but do not fail the run; write it with ="),
    ("max-output", "SIZE", "captured output kept per test (default: 10MB)"),
    ("keep-together", "none|class|module", "run these tests in order in one worker"),
    (
        "start",
        "auto|fork|preload|spawn",
        "how workers start (default: auto, which forks unless that is unsafe)",
    ),
    ("runner-prefix", "CMD", "start each worker under a wrapper such as valgrind"),
    ("resource", "NAME=AMOUNT", "a budget that running tests share, such as vram=8GiB; repeatable"),
    ("devices", "VAR[=a,b]", "deal devices round the workers through this variable"),
    ("device-resource", "NAME=AMOUNT", "a budget that each device has, such as vram=8GiB; repeatable"),
    ("mpiexec", "CMD", "start the ranks of MPI tests with this command (default: mpiexec)"),
    ("share-fixture", "NAME", "set this session fixture up once, before forking; repeatable"),
    ("diagnose", None, "find out by experiment why each failed test failed"),
    ("slurm", "N|auto", "run on N Slurm nodes, through srun; auto takes the whole allocation"),
    ("srun", "OPTIONS", "more options for srun; write it with =; repeatable"),
    ("ssh", "HOST", "run on this host, through ssh; repeatable"),
    (
        "remote",
        "CMD",
        "run on the machine that this prefix leads to, such as 'docker exec -i NAME'; repeatable",
    ),
    ("remote-dir", "DIR", "where rootdir is on the machines; write it with = (default: as here)"),
    ("remote-python", "PATH", "the interpreter on the machines; write it with = (default: as here)"),
    ("remote-env", "NAME[=VALUE]", "set this variable on the machines, by default as it is here; repeatable"),
    ("shard", "I/N", "run the I-th of N parts of the suite"),
    ("timings", "JUNIT", "balance the parts of --outlast-shard by an earlier run's times; write it with ="),
    ("only", "NODEID", "collect as usual, then run only these tests, in this order; repeatable"),
    ("resume", None, "carry on the last run if it was cut short"),
    ("affected", None, "run only the tests that a change can affect, and reuse the other results"),
    ("why", None, "as --outlast-affected, and say for each test why it runs"),
    ("watch", None, "stay up, and run the affected tests whenever a file is saved"),
    ("state", "DIR", "where the ledger is kept; write it with = (default: in pytest's cache)"),
    ("debug", "FILE", "write every event and scheduling decision to this file; write it with ="),
]
REPEATABLE = ("resource", "device-resource", "share-fixture", "only", "srun", "ssh", "remote", "remote-env")
INI_ONLY = [
    ("serial", "before|after: when serial tests run (default: after the rest)"),
    ("strays", "end|keep: what happens to processes that tests leave behind (default: end)"),
    ("diagnose-budget", "time allowed for all of --outlast-diagnose's experiments (default: 5m)"),
    ("notice-after", "name a test, and estimate the run's end, after this long (default: 30s; 0: never)"),
    ("lost-after", "a machine that is silent for this long is lost (default: 30s)"),
]

INI_LISTS = [
    (
        "ignore-paths",
        "patterns of paths on which no test depends, for --outlast-affected and --outlast-resume",
    ),
    ("ignore-variables", "patterns of variables that count only where the project's Python code reads them"),
    ("ignore-connections", "native libraries, or `children`, whose connections no test depends on"),
]


class Machine(NamedTuple):
    """Another machine, as one of the flags has named it."""

    engine: str  # that flag: slurm, ssh or remote
    words: tuple[str, ...]
    # Only xdist's --tx gives these for one machine.
    jobs: int | None = None
    python: str | None = None
    folder: str | None = None
    environment: tuple[tuple[str, str], ...] = ()


def key_of(name: str) -> str:
    """The ini key of a setting, which is also its attribute among the options."""
    return "outlast_" + name.replace("-", "_")
