"""Metrics from JSON files: any that a key points into, and those of three benchmark tools as they come."""

# ruff: noqa: PTH118, PTH123 (a supervisor does not load pathlib)

import functools
import json
import math
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

_LARGEST = 100_000_000  # bytes
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}


class Unusable(Exception):
    """The run has left no value for a metric."""


def read(folder: str, files: Mapping[str, tuple[str, str | None, str | None]]) -> dict[str, float]:
    load = functools.cache(_load)
    values = {}
    for name, (file, key, benchmark) in files.items():
        try:
            document = load(os.path.join(folder, file))
            found = {name: _at(document, key)} if key else _benchmarks(name, document, benchmark)
        except Unusable as error:
            raise Unusable(f"metric {name} is missing: {file} {error}") from None
        for each, value in found.items():
            if isinstance(value, bool) or not isinstance(value, float) or not math.isfinite(value):
                raise Unusable(f"metric {each} is {json.dumps(value):.100} in {file}, not a finite number")
            values[each.encode(errors="backslashreplace").decode()] = value
    return values


def _load(path: str) -> Any:
    try:
        if not os.path.isfile(path):  # noqa: PTH113 (opening a pipe would wait for ever)
            raise Unusable("is not in $OUTLAST_OUTPUT")
        with open(path, "rb") as file:
            if len(content := file.read(_LARGEST + 1)) > _LARGEST:
                raise Unusable("is over 100 MB")
        return json.loads(content, parse_int=float)
    except OSError as error:
        raise Unusable(f"cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Unusable(f"is not JSON: {error}") from None


def _at(node: Any, key: str) -> Any:
    """The value at a dotted path. A name that itself has a dot in it is taken whole."""
    path = key
    while True:
        names = {str(index): each for index, each in enumerate(node)} if isinstance(node, list) else node
        names = names if isinstance(names, dict) else {}
        if path in names:
            return names[path]
        if (
            head := max((each for each in names if path.startswith(f"{each}.")), key=len, default=None)
        ) is None:
            raise Unusable(f"has no `{key}`{_known(names)}")
        node, path = names[head], path[len(head) + 1 :]


def _benchmarks(name: str, document: Any, only: str | None) -> dict[str, Any]:
    try:
        times = _times(document)
    except (AttributeError, KeyError, TypeError):
        times = None  # it only looked like a tool's
    if times is None:
        raise Unusable(
            "is not from hyperfine, Google Benchmark or pytest-benchmark, so the metric needs a `key`"
        )
    if not times or (only and only not in times):
        raise Unusable(f"has no benchmark `{only}`{_known(times)}" if only else "has no benchmark")
    # hyperfine's name for a command is its text, which is apt to differ between the cells that are to be compared.
    if only or (len(times) == 1 and "benchmarks" not in document):
        return {name: times[only or next(iter(times))]}
    return {f"{name}:{benchmark}": seconds for benchmark, seconds in times.items()}


def _known(names: Mapping[str, Any]) -> str:
    return f"; there are: {', '.join(names)}" if names else ""


def _times(document: Any) -> dict[str, Any] | None:
    """Each benchmark's median in seconds. A tool's own repetitions share a process, so they make one sample."""
    if "machine_info" in document and "benchmarks" in document:  # pytest-benchmark
        entries = document["benchmarks"]
        uses = Counter(each["name"] for each in entries)
        names = [str(each["name" if uses[each["name"]] == 1 else "fullname"]) for each in entries]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise Unusable(f"has two benchmarks named {twice[0]}")
        return {name: each["stats"]["median"] for name, each in zip(names, entries, strict=True)}
    if "context" in document and "benchmarks" in document:
        return _google_times(document["benchmarks"])
    if "results" in document and all("command" in each and "mean" in each for each in document["results"]):
        return _hyperfine_times(document["results"])
    return None


def _hyperfine_times(results: list[dict[str, Any]]) -> dict[str, Any]:
    times = {str(each["command"]): each["median"] for each in results}
    if len(times) < len(results):
        raise Unusable("has two commands of one name; tell them apart with --command-name")
    return times


def _google_times(entries: list[dict[str, Any]]) -> dict[str, Any]:
    runs, medians, seen = defaultdict(list), {}, set()
    for each in entries:
        name = str(each.get("run_name", each["name"]))
        if each.get("error_occurred"):  # the program exits 0 all the same
            raise Unusable(f"says that {name} failed: {each.get('error_message')}")
        if each.get("skipped"):
            continue
        # Each repetition of a benchmark has an index of its own, and each of its aggregates a name.
        if (part := each.get("aggregate_name", each.get("repetition_index"))) is not None:
            if (name, part) in seen:
                raise Unusable(f"has two benchmarks named {name}; tell them apart with ->Name()")
            seen.add((name, part))
        if each.get("run_type") != "aggregate":
            runs[name].append(each["real_time"] * _SECONDS[each["time_unit"]])
        elif each["aggregate_name"] == "median":
            medians[name] = each["real_time"] * _SECONDS[each["time_unit"]]
    return medians | {name: statistics.median(times) for name, times in runs.items()}
