"""The flags and markers of the plugins whose jobs outlast does: xdist, rerunfailures, timeout and forked."""

import math
import os
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from outlast._pytest.compat.rerunfailures import given_patterns
from outlast._pytest.options import Machine

_MARKERS = [
    "serial: run with nothing else running",
    "xdist_group(name): run the tests of this name in one worker",
    "flaky(reruns=1, only_rerun=None, rerun_except=None, condition=True): retry after a failure",
    "timeout(seconds, func_only=False): limit for each attempt",
    "forked: run in a worker of its own",
]

_REPLACED_MODULES = ("pytest_rerunfailures", "pytest_timeout", "pytest_forked")
# "scope" is a class, or else the module. Only xdist's flag can ask for it.
_KEEP_TOGETHER = {"loadscope": "scope", "loadfile": "module"}


def as_our_flags(config: pytest.Config) -> dict[str, tuple[str, object]]:
    """What the other plugins were asked for: by our flag's name, their flag and its value."""
    options = vars(config.option)
    if options.get("dist") == "each":
        raise pytest.UsageError("--dist each does not work with --outlast, which runs each test once")
    if options.get("tx") and options.get("rsyncdir"):
        raise pytest.UsageError("--rsyncdir does not work with --outlast, which copies no code")
    if options.get("looponfail"):
        raise pytest.UsageError("--looponfail does not work with --outlast")

    found: dict[str, tuple[str, object]] = {}
    if options.get("tx") and (here := _read_specs(config)[1]):
        found["jobs"] = ("--tx", here)
    if workers := options.get("numprocesses"):
        if isinstance(workers, str):
            workers = (
                config.hook.pytest_xdist_auto_num_workers(config=config) if _counts_workers(config) else None
            )
        found["jobs"] = ("-n", min(workers, options.get("maxprocesses") or workers) if workers else "auto")
    if options.get("dist") in _KEEP_TOGETHER:
        found["keep-together"] = ("--dist", _KEEP_TOGETHER[options["dist"]])
    if _plugin(config, "pytest_forked") and options["forked"]:
        found["recycle"] = ("--forked", "always")
    if _plugin(config, "pytest_rerunfailures"):
        for flag in ("only_rerun", "rerun_except"):
            for pattern in given_patterns(config, flag):
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise pytest.UsageError(f"--{flag.replace('_', '-')} {pattern!r}: {error}") from None
        if (reruns := _first_given(options["reruns"], config.getini("reruns"))) is not None:
            found["retries"] = ("--reruns", reruns)
        if options.get("fail_on_flaky"):
            found["fail-on-flaky"] = ("--fail-on-flaky", True)
    if _plugin(config, "pytest_timeout"):
        limit = _first_given(options["timeout"], os.environ.get("PYTEST_TIMEOUT"), config.getini("timeout"))
        if limit is not None:
            found["timeout"] = ("--timeout", limit)
    return found


def machines(config: pytest.Config) -> list[Machine]:
    """The machines that xdist's --tx names, unless its -n overrides that."""
    return [] if config.option.numprocesses else _read_specs(config)[0]


def _read_specs(config: pytest.Config) -> tuple[list[Machine], int | None]:
    from outlast._pytest.compat.xdist_specs import read_specs

    return read_specs(config.option.tx)


class Limits(NamedTuple):
    """What the other plugins can ask for, and our own flags cannot."""

    forced_retries: int | None
    retries_in_all: float
    never_retried: list[Path]
    deadline: float  # of the whole session, on the monotonic clock
    func_only: bool  # whether their timeouts spare fixtures
    most_jobs: float


def read_limits(config: pytest.Config) -> Limits:
    options, deadline = vars(config.option), math.inf
    if _plugin(config, "pytest_timeout") and "session_timeout" in options:
        given = _first_given(options["session_timeout"], config.getini("session_timeout"), 0)
        try:
            deadline = time.monotonic() + (float(str(given)) or math.inf)
        except ValueError:
            raise pytest.UsageError(f"session_timeout: {given!r} is not a number of seconds") from None
    func_only = bool(_plugin(config, "pytest_timeout") and config.getini("timeout_func_only"))
    in_all = options.get("max_suite_reruns")
    excluded = [config.rootpath / path for path in options.get("rerun_exclude_path") or ()]
    return Limits(
        options.get("force_reruns"),
        math.inf if in_all is None else in_all,
        excluded,
        deadline,
        func_only,
        options.get("maxprocesses") or math.inf,
    )


def register_markers(config: pytest.Config) -> None:
    for line in _MARKERS:
        config.addinivalue_line("markers", line)


def switch_off(config: pytest.Config) -> None:
    for name in _REPLACED_MODULES:
        if plugin := _plugin(config, name):
            config.pluginmanager.unregister(plugin)


def _counts_workers(config: pytest.Config) -> bool:
    """Whether the user has told xdist what `-n auto` means."""
    return "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ or any(
        not implementation.function.__module__.startswith("xdist.")
        for implementation in config.hook.pytest_xdist_auto_num_workers.get_hookimpls()
    )


def _plugin(config: pytest.Config, module: str) -> object:
    # By module, since the name depends on whether `-p` or an entry point loaded it.
    plugin = sys.modules.get(module)
    return plugin if plugin and config.pluginmanager.get_name(plugin) else None


def _first_given(*values: object) -> object:
    return next((value for value in values if value not in (None, "")), None)
