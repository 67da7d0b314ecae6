"""The files of benchmark tools. Whatever unit a tool chose, each benchmark comes out in seconds for one operation."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

_SECONDS = {"ps": 1e-12, "ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60, "hr": 3600, "day": 86400}
_GO_NAME = re.compile(r"Benchmark(?![a-z])\S*")
_GO_TIME = re.compile(r"(?:^|\s)\d+\s+(\d[\d.]*(?:e[+-]?\d+)?) ns/op(?:\s|$)")


class Unusable(Exception):
    """The run has left no value for a metric."""


def times_in_json(document: Any) -> dict[str, Any] | None:
    """Each benchmark's median in seconds. A tool's own repetitions share a process, so they make one sample."""
    if isinstance(document, list):
        return _jmh_times(document) if all("primaryMetric" in each for each in document) else None
    if document.get("reason") == "benchmark-complete":  # one line of cargo-criterion's
        return _criterion_times([document])
    if "median_abs_dev" in document and "median" in document:  # criterion's estimates.json
        return {"": _criterion_estimate(document)}
    if "machine_info" in document and "benchmarks" in document:  # pytest-benchmark
        entries = document["benchmarks"]
        uses = Counter(each["name"] for each in entries)
        names = [each["name" if uses[each["name"]] == 1 else "fullname"] for each in entries]
        return _by_name(zip(names, (each["stats"]["median"] for each in entries), strict=True))
    if "context" in document and "benchmarks" in document:
        return _google_times(document["benchmarks"])
    if "results" in document and all("command" in each and "mean" in each for each in document["results"]):
        times = ((each["command"], each["median"]) for each in document["results"])
        return _by_name(times, "; tell them apart with --command-name")
    return None


def _by_name(times: Iterable[tuple[Any, Any]], hint: str = "") -> dict[str, Any]:
    found = {}
    for name, seconds in times:
        if str(name) in found:
            raise Unusable(f"has two benchmarks named {name}{hint}")
        found[str(name)] = seconds
    return found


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


def _jmh_times(entries: list[dict[str, Any]]) -> dict[str, Any]:
    names = []
    for each in entries:
        params = ",".join(f"{name}={value}" for name, value in sorted(each.get("params", {}).items()))
        names.append(f"{each['benchmark']}[{params}]" if params else str(each["benchmark"]))
    uses, times = Counter(names), []
    for name, each in zip(names, entries, strict=True):
        own = name if uses[name] == 1 else f"{name}/{each['mode']}"
        times.append((own, _jmh_time(own, each["primaryMetric"])))
    return _by_name(times)


def _jmh_time(name: str, metric: dict[str, Any]) -> Any:
    """Seconds for one operation, also of a throughput, so that a change of mode or of unit changes no value."""
    score, (above, _, below) = metric["score"], str(metric["scoreUnit"]).partition("/")
    if not isinstance(score, float):  # JMH writes "NaN"
        return score
    if above == "ops" and below in _SECONDS:
        return _SECONDS[below] / score if score else "infinite"
    if above in _SECONDS:
        return score * _SECONDS[above]
    raise Unusable(f"has {name} in `{metric['scoreUnit']}`, which is no time and no throughput")


def _criterion_times(messages: Iterable[dict[str, Any]]) -> dict[str, Any]:
    typical = _by_name((it["id"], it["typical"]) for it in messages if it["reason"] == "benchmark-complete")
    for name, each in typical.items():
        if each["unit"] not in _SECONDS:
            raise Unusable(f"has {name} in `{each['unit']}`, which is no time")
    return {name: each["estimate"] * _SECONDS[each["unit"]] for name, each in typical.items()}


def _criterion_estimate(estimates: dict[str, Any]) -> float:
    """The estimate that criterion prints, and that cargo-criterion calls typical."""
    return float((estimates.get("slope") or estimates["mean"])["point_estimate"]) * _SECONDS["ns"]


def times_in_criterions_folder(results: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """`results` has each benchmark's `benchmark.json` and `estimates.json`."""
    return {str(benchmark["full_id"]): _criterion_estimate(estimates) for benchmark, estimates in results}


def times_in_text(text: str) -> dict[str, Any] | None:
    """The benchmarks in what cargo-criterion or `go test` printed, or None if it was neither."""
    lines = text.splitlines()
    if messages := [line for line in lines if line.startswith("{") and '"benchmark-complete"' in line]:
        return _criterion_times(json.loads(line, parse_int=float) for line in messages)
    return _go_times(lines)


def _go_times(lines: Iterable[str]) -> dict[str, Any] | None:
    runs: dict[tuple[str, str], list[float]] = defaultdict(list)
    package, name, is_go = "", None, False
    for line in lines:
        if re.match(r"\s*--- FAIL: |FAIL(\s|$)", line):  # a pipe to `tee` hides the exit status
            raise Unusable(f"says that a benchmark failed: {' '.join(line.split())}")
        if line.startswith("pkg: "):
            package, is_go = line.removeprefix("pkg: ").strip(), True
        elif found := _GO_NAME.match(line):
            name = found[0].removeprefix("Benchmark")
        # What a benchmark prints comes between its name and its numbers.
        if name is not None and (found := _GO_TIME.search(line)):
            runs[package, name].append(float(found[1]) * _SECONDS["ns"])
            name = None
    if not runs:
        return {} if is_go else None
    # Names end in the number of CPUs, which differs between machines. It stays where -cpu has given several.
    endings = {found[0] if (found := re.search(r"-\d+$", name)) else "" for _, name in runs}
    ending = endings.pop() if len(endings) == 1 else ""
    uses = Counter(name for _, name in runs)
    return {
        (name if uses[name] == 1 else f"{package}.{name}").removesuffix(ending): statistics.median(times)
        for (package, name), times in runs.items()
    }
