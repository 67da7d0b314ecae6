"""Metrics from files: any JSON that a key points into, and those of benchmark tools as they come."""

# ruff: noqa: PTH118, PTH123 (a supervisor does not load pathlib)

import functools
import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from outlast._campaign.parsers import benchmark_tools
from outlast._campaign.parsers.benchmark_tools import Unusable

_LARGEST = 100_000_000  # bytes


class _NotJson(Unusable):
    pass


def read(folder: str, files: Mapping[str, tuple[str, str | None, str | None]]) -> dict[str, float]:
    load = functools.cache(_load)
    values = {}
    for name, (file, key, benchmark) in files.items():
        try:
            path = os.path.join(folder, file)
            found = {name: _at(load(path), key)} if key else _benchmarks(name, path, load, benchmark)
        except Unusable as error:
            raise Unusable(f"metric {name} is missing: {file} {error}") from None
        for each, value in found.items():
            if isinstance(value, bool) or not isinstance(value, float) or not math.isfinite(value):
                raise Unusable(f"metric {each} is {json.dumps(value):.100} in {file}, not a finite number")
            values[each.encode(errors="backslashreplace").decode()] = value
    return values


def _load(path: str) -> Any:
    try:
        return json.loads(_content(path), parse_int=float)
    except (ValueError, RecursionError) as error:
        raise _NotJson(f"is not JSON: {error}") from None


def _content(path: str) -> bytes:
    try:
        if not os.path.isfile(path):  # noqa: PTH113 (opening a pipe would wait for ever)
            raise Unusable("is not in $OUTLAST_OUTPUT")
        with open(path, "rb") as file:
            if len(content := file.read(_LARGEST + 1)) > _LARGEST:
                raise Unusable("is over 100 MB")
    except OSError as error:
        raise Unusable(f"cannot be read: {error.strerror}") from None
    return content


def _at(node: Any, key: str) -> Any:
    """The value at a dotted path. A name that itself has a dot in it is taken whole."""
    path = key
    while True:
        names = {str(index): each for index, each in enumerate(node)} if isinstance(node, list) else node
        names = names if isinstance(names, dict) else {}
        if path in names:
            return names[path]
        head = max((each for each in names if path.startswith(f"{each}.")), key=len, default=None)
        if head is None:
            raise Unusable(f"has no `{key}`{_known(names)}")
        node, path = names[head], path[len(head) + 1 :]


def _times(path: str, load: Callable[[str], Any]) -> tuple[dict[str, Any] | None, bool]:
    """The benchmarks in a tool's file, or None if it is no tool's; and whether they have lasting names."""
    if os.path.isdir(path):  # noqa: PTH112
        with_results = (folder for folder, _, names in os.walk(path) if "benchmark.json" in names)
        newest = sorted(folder for folder in with_results if folder.endswith("/new"))
        results = ((load(f"{it}/benchmark.json"), load(f"{it}/estimates.json")) for it in newest)
        return benchmark_tools.times_in_criterions_folder(results), True
    try:
        document = load(path)
    except _NotJson:
        if (times := benchmark_tools.times_in_text(_content(path).decode("utf-8-sig", "replace"))) is None:
            raise
        return times, True
    # hyperfine's name for a command is its text, which is apt to differ between the cells that are to be compared.
    is_named = isinstance(document, list) or "benchmarks" in document or "reason" in document
    return benchmark_tools.times_in_json(document), is_named


def _benchmarks(name: str, path: str, load: Callable[[str], Any], only: str | None) -> dict[str, Any]:
    try:
        times, is_named = _times(path, load)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        times = None  # it only looked like a tool's
    if times is None:
        raise Unusable("is not from a benchmark tool that outlast knows, so the metric needs a `key`")
    if not times or (only and only not in times):
        raise Unusable(f"has no benchmark `{only}`{_known(times)}" if only else "has no benchmark")
    if only or (len(times) == 1 and not is_named):
        return {name: times[only or next(iter(times))]}
    return {f"{name}:{benchmark}": seconds for benchmark, seconds in times.items()}


def _known(names: Mapping[str, Any]) -> str:
    return f"; there are: {', '.join(names)}" if names else ""
