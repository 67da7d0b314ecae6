"""Doing the jobs of pytest-xdist, -rerunfailures, -timeout and -forked. Runs in every process."""

import math
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest

_MARKERS = [
    "serial: run with nothing else running",
    "xdist_group(name): run the tests of this name in one worker",
    "flaky(reruns=1, only_rerun=None, rerun_except=None, condition=True): retry after a failure",
    "timeout(seconds): limit for each attempt",
    "forked: run in a worker of its own",
]
WORKER, WORKER_COUNT, RUN_ID = "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID"

_REPLACED_MODULES = ("pytest_rerunfailures", "pytest_timeout", "pytest_forked")
# "scope" is a class, or else the module. Only xdist's flag can ask for it.
_KEEP_TOGETHER = {"loadscope": "scope", "loadfile": "module"}


def as_our_flags(config: pytest.Config) -> dict[str, tuple[str, object]]:
    """What the other plugins were asked for: by our flag's name, their flag and its value."""
    options = vars(config.option)
    if options.get("tx") or options.get("dist") == "each":
        flag = "--tx" if options.get("tx") else "--dist each"
        raise pytest.UsageError(
            f"{flag} does not work with --outlast, which runs each test once on this machine"
        )
    if options.get("looponfail"):
        raise pytest.UsageError("--looponfail does not work with --outlast")

    found: dict[str, tuple[str, object]] = {}
    if workers := options.get("numprocesses"):
        most = options.get("maxprocesses")
        if isinstance(workers, str):
            workers = (
                config.hook.pytest_xdist_auto_num_workers(config=config) if _counts_workers(config) else None
            )
        found["jobs"] = ("-n", min(workers, most or workers) if workers else "auto")
    if options.get("dist") in _KEEP_TOGETHER:
        found["keep-together"] = ("--dist", _KEEP_TOGETHER[options["dist"]])
    if _plugin(config, "pytest_forked") and options["forked"]:
        found["recycle"] = ("--forked", "always")
    if _plugin(config, "pytest_rerunfailures"):
        for flag in ("only_rerun", "rerun_except"):
            for pattern in _patterns(config, flag):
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


class Limits(NamedTuple):
    """What the other plugins can ask for, and our own flags cannot."""

    forced_retries: int | None
    retries_in_all: float
    never_retried: list[Path]
    deadline: float  # of the whole session, on the monotonic clock


def read_limits(config: pytest.Config) -> Limits:
    options, deadline = vars(config.option), math.inf
    if _plugin(config, "pytest_timeout") and "session_timeout" in options:
        given = _first_given(options["session_timeout"], config.getini("session_timeout"), 0)
        try:
            deadline = time.monotonic() + (float(str(given)) or math.inf)
        except ValueError:
            raise pytest.UsageError(f"session_timeout: {given!r} is not a number of seconds") from None
    in_all = options.get("max_suite_reruns")
    excluded = [config.rootpath / path for path in options.get("rerun_exclude_path") or ()]
    return Limits(options.get("force_reruns"), math.inf if in_all is None else in_all, excluded, deadline)


def prepare(config: pytest.Config) -> None:
    """Before conftest files load, so that their fixtures override ours, and before pytest-cov looks for xdist."""
    if not hasattr(config.known_args_namespace, "numprocesses"):
        config.pluginmanager.register(_Fixtures(), "outlast-fixtures")
    stand_down_xdist(config.known_args_namespace)


def register_markers(config: pytest.Config) -> None:
    for line in _MARKERS:
        config.addinivalue_line("markers", line)


def stand_down_xdist(options: object) -> None:
    if hasattr(options, "numprocesses"):
        vars(options).update(numprocesses=None, dist="no", distload=False, tx=[])


def stand_down_the_rest(config: pytest.Config) -> None:
    for name in _REPLACED_MODULES:
        if plugin := _plugin(config, name):
            config.pluginmanager.unregister(plugin)


def worker_input(config: pytest.Config, slot: int, jobs: int) -> dict[str, Any]:
    """What xdist gives a worker as `config.workerinput`, with what plugins and conftest files add to it."""
    name = f"gw{slot}"
    given = {
        "workerid": name,
        "workercount": jobs,
        "testrunuid": os.environ[RUN_ID],
        "mainargv": list(sys.argv),
    }
    if hasattr(config.hook, "pytest_configure_node"):
        # pytest-cov's hook wants a remote gateway; its adapter does the work instead.
        skipped = filter(None, [config.pluginmanager.get_plugin("_cov")])
        hook = config.pluginmanager.subset_hook_caller("pytest_configure_node", list(skipped))
        hook(node=SimpleNamespace(config=config, workerinput=given, gateway=SimpleNamespace(id=name)))
    return given


class _Fixtures:
    """For suites that use xdist's fixtures where xdist is not installed."""

    @pytest.fixture(scope="session")
    def worker_id(self, request: pytest.FixtureRequest) -> str:
        """The worker's name, such as gw0."""
        return str(getattr(request.config, "workerinput", {}).get("workerid", "master"))

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        """An id that all workers of this run share."""
        return os.environ[RUN_ID]


def deserves_retry(item: pytest.Item, error: BaseException) -> bool:
    """Whether rerunfailures' `only_rerun`, `rerun_except` and `condition` allow a retry after `error`."""
    marker = item.get_closest_marker("flaky")
    arguments = marker.kwargs if marker else {}

    def matches(name: str, unset: bool) -> bool:
        patterns = arguments[name] if name in arguments else _patterns(item.config, name)
        return (
            unset
            if not patterns
            else any(
                isinstance(each, pattern)
                if isinstance(pattern, type)
                else re.search(pattern, f"{type(each).__name__}: {each}")
                for pattern in ([patterns] if isinstance(patterns, str | type) else patterns)
                for each in _chain(error, with_context=name == "only_rerun")
            )
        )

    try:
        condition = arguments.get("condition", True)
        if isinstance(condition, str):
            names = {"os": os, "sys": sys, "platform": platform, "config": item.config, "error": error}
            condition = eval(condition, names | getattr(getattr(item, "obj", None), "__globals__", {}))
        elif callable(condition):
            import inspect

            condition = condition(error) if inspect.signature(condition).parameters else condition()
        return bool(condition) and matches("only_rerun", True) and not matches("rerun_except", False)
    except Exception:
        return False  # a broken condition must not hide the failure behind a retry


def _chain(error: BaseException | None, with_context: bool) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if with_context else None)


def _patterns(config: pytest.Config, name: str) -> list[str]:
    if not hasattr(config.option, name):
        return []
    try:
        return list(getattr(config.option, name) or config.getini(name))
    except ValueError:  # older releases have the flag but no ini key
        return []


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
