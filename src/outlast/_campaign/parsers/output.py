"""Reading a run's output. The runner has a supervisor do it, where a huge log or a slow pattern holds nobody up."""

# ruff: noqa: PTH123 (a supervisor does not load pathlib)

import errno
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from outlast._campaign import logs

Reading = tuple[str | None, dict[str, float]]  # why the run fails, if it does, and the metrics' values


def read(
    log: str,
    folder: str,
    expect: Sequence[str],
    reject: Sequence[str],
    patterns: Mapping[str, str],
    files: Mapping[str, tuple[str, str | None, str | None]],
    again: bool = False,
) -> Reading:
    """Judge a run's output. `patterns` and `files` are by metric; a file is a path, a key and a benchmark.

    A log that was cut holds only the lines that its own patterns wanted. Read `again`, it is as good as missing.
    """

    def on_cut() -> None:
        if again and (expect or reject or patterns):
            raise FileNotFoundError(errno.ENOENT, "it was cut", log)

    reason, values = _read_log(logs.lines(log, on_cut), expect, reject, patterns)
    if files and not reason:
        from outlast._campaign.parsers import result_files

        try:
            values = result_files.read(folder, files) | values
        except result_files.Unusable as error:
            return _shorten(str(error)), {}
    return reason, values


def _read_log(
    batches: Iterable[list[str]], expect: Sequence[str], reject: Sequence[str], metrics: Mapping[str, str]
) -> Reading:
    unmet = [re.compile(pattern) for pattern in expect]
    rejected = [re.compile(pattern) for pattern in reject]
    wanted = {name: re.compile(pattern) for name, pattern in metrics.items()}
    found: dict[str, str] = {}
    for lines in batches:
        for pattern in rejected:
            if (line := next(filter(pattern.search, lines), None)) is not None:
                return f"a line matches '{pattern.pattern}': {_shorten(line)}", {}
        unmet = [pattern for pattern in unmet if not any(map(pattern.search, lines))]
        for name, pattern in wanted.items():
            if (line := next(filter(pattern.search, reversed(lines)), None)) is not None:
                for match in pattern.finditer(line):
                    found[name] = match[1] or ""
        if not (unmet or rejected or wanted):
            break
    if unmet:
        return f"no line matches '{unmet[0].pattern}'", {}
    values = {}
    for name, text in metrics.items():
        if name not in found:
            return f"metric {name} is missing: no line matches '{text}'", {}
        try:
            value = values[name] = float(found[name])
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or "_" in found[name]:  # only Python reads 1_0 as ten
            return f"metric {name} is '{_shorten(found[name])}', not a finite number", {}
    return None, values


def last_line(log: str) -> str:
    with open(log, "rb") as file:
        file.seek(max(0, file.seek(0, 2) - logs.OVERLAP))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return _shorten(lines[-1]) if lines else ""


def _shorten(line: str) -> str:
    line = line.strip()
    return line if len(line) <= 300 else f"{line[:300]}..."
