"""What each collected item's markers, and the settings, ask for."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pytest

from outlast._pytest.compat import mpi_markers, xdist
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.engine.collect import quarantine
from outlast._pytest.engine.model import Test
from outlast._pytest.engine.settings import Settings, parse_count
from outlast._system.quantities import parse_amount, parse_duration, parse_size

_MARKERS = frozenset(("outlast", "serial", "forked", "timeout", "flaky", "xdist_group", "parallel", "mpi"))
_ARGUMENTS = (
    "serial",
    "timeout",
    "retries",
    "fresh",
    "group",
    "needs",
    "memory_limit",
    "ranks",
    "launcher",
    "always",
    "inputs",
)
_MOST_RANKS = 256


def read_tests(
    items: Sequence[pytest.Item], settings: Settings, adapters: Iterable[Adapter] = ()
) -> list[Test]:
    tests = []
    seen: Counter[str] = Counter()
    scope_of = xdist.scope_splitter(items[0].config) if items else None
    for index, item in enumerate(items):
        nodeid = item.nodeid
        seen[nodeid] += 1
        key = nodeid if seen[nodeid] == 1 else f"{nodeid} #{seen[nodeid]}"
        test = Test(item, index, key, settings.timeout, settings.retries)
        test.func_only, test.memory_limit = settings.func_only, settings.memory_limit
        if scope_of:
            test.group = scope_of(nodeid)
        elif settings.keep_together != "none":
            test.group = _natural_group(item, settings.keep_together)
        # The closest marker comes last and wins, argument by argument.
        for marker in reversed([marker for marker in item.iter_markers() if marker.name in _MARKERS]):
            try:
                _apply(marker, test, settings)
            except (ValueError, TypeError) as error:
                raise pytest.UsageError(f"{nodeid}: marker {marker.name}: {error}") from None
        if test.ranks:
            test.fresh, test.group = True, None  # its processes run no other test
        if (forced := settings.limits.forced_retries) is not None:
            test.retries = forced
        if any(map(item.path.is_relative_to, settings.limits.never_retried)):
            test.retries = 0
        for adapter in adapters:
            test.serial |= adapter.wants_the_machine(item)
        tests.append(test)
    if settings.quarantine:
        is_listed = quarantine.read(settings.quarantine)
        for test in tests:
            test.quarantined = is_listed(test.item.nodeid)
    return tests


def _natural_group(item: pytest.Item, keep_together: str) -> str | None:
    if keep_together != "module" and (holder := item.getparent(pytest.Class)):
        return holder.nodeid
    return None if keep_together == "class" else item.nodeid.partition("::")[0]


def _apply(marker: pytest.Mark, test: Test, settings: Settings) -> None:
    def argument(name: str, default: object) -> Any:
        return marker.args[0] if marker.args else marker.kwargs.get(name, default)

    match marker.name:
        case "outlast":
            if marker.args:
                raise ValueError("its arguments must be given by name")
            for name, value in marker.kwargs.items():
                _set(test, name, value)
        case "serial":
            test.serial = True
        case "forked":
            test.fresh = True
        case "timeout":
            _set(test, "timeout", argument("timeout", None))
            func_only = marker.args[2] if marker.args[2:] else marker.kwargs.get("func_only")
            test.func_only = settings.limits.func_only if func_only is None else bool(func_only)
        case "xdist_group":
            _set(test, "group", argument("name", "default"))
        # Two other plugins have a marker of that name, and do their own retrying.
        case "flaky" if not any(map(test.item.config.pluginmanager.has_plugin, ("flaky", "pytest-retry"))):
            _set(test, "retries", argument("reruns", 1))
        case "parallel" | "mpi" if ranks := mpi_markers.ranks_for(test.item, marker):
            _set(test, "ranks", ranks)
            test.uses_mpi = True


def _set(test: Test, name: str, value: object) -> None:
    if name not in _ARGUMENTS:
        raise ValueError(
            f"unknown argument {name!r}; it takes {', '.join(_ARGUMENTS[:-1])} and {_ARGUMENTS[-1]}"
        )
    if value is None:
        return
    if name in ("serial", "fresh", "always"):
        setattr(test, name, bool(value))
    elif name == "inputs":
        patterns: Any = value if isinstance(value, list | tuple) else [value]
        test.inputs = [*test.inputs, *map(os.fsdecode, patterns)]
    elif name == "timeout":
        test.timeout = parse_duration(f"{value:f}" if isinstance(value, float) else str(value))
        test.func_only = False
    elif name == "retries":
        test.retries = parse_count(str(value))
    elif name == "memory_limit":
        test.memory_limit = parse_size(f"{value:f}" if isinstance(value, float) else str(value))
    elif name == "ranks":
        test.ranks = parse_count(str(value), 1)
        if test.ranks > _MOST_RANKS:
            raise ValueError(f"ranks is {value}, and may be at most {_MOST_RANKS}")
    elif name == "launcher":
        if value not in ("torchrun", "mpi"):
            raise ValueError(f"launcher is {value!r}, not 'torchrun' or 'mpi'")
        test.uses_mpi = value == "mpi"
    elif name == "group":
        test.group = ("named", str(value))
    elif isinstance(value, Mapping):
        test.needs = {**test.needs, **{str(resource): parse_amount(each) for resource, each in value.items()}}
    else:
        raise ValueError(f"needs is {value!r}, not a mapping such as {{'vram': '6GiB'}}")
