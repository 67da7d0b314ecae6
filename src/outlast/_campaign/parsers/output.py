"""Reading a run's output. The runner has a supervisor do it, where a huge log or a slow pattern holds nobody up."""

# ruff: noqa: PTH123 (a supervisor does not load pathlib)

import errno
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from outlast._campaign import logs
from outlast._campaign.parsers.matches import Matches, MetricPattern, NoValue, shorten

Reading = tuple[str | None, dict[str, float]]  # why the run fails, if it does, and the metrics' values


class Search(NamedTuple):
    """What to look for in a run's output."""

    expect: Sequence[str] = ()
    reject: Sequence[str] = ()
    patterns: Mapping[str, MetricPattern] = {}  # these two are by metric
    files: Mapping[str, tuple[str, str | None, str | None]] = {}  # a path, a key and a benchmark


def read(log: str, folder: str, search: Search, again: bool = False) -> Reading:
    """Judge a run by its log, and by the result files in `folder`.

    A log that was cut holds only the lines that its own patterns wanted. Read `again`, it is as good as missing.
    """

    def on_cut() -> None:
        if again and (search.expect or search.reject or search.patterns):
            raise FileNotFoundError(errno.ENOENT, "it was cut", log)

    reason, values = _read_log(logs.lines(log, on_cut), search)
    if search.files and not reason:
        from outlast._campaign.parsers import benchmark_tools, result_files

        try:
            values = result_files.read(folder, search.files) | values
        except benchmark_tools.Unusable as error:
            return shorten(str(error)), {}
    return reason, values


def _read_log(batches: Iterable[list[str]], search: Search) -> Reading:
    unmet = [re.compile(pattern) for pattern in search.expect]
    rejected = [re.compile(pattern) for pattern in search.reject]
    wanted = [Matches(name, pattern) for name, pattern in search.patterns.items()]
    for lines in batches:
        for pattern in rejected:
            if (line := next(filter(pattern.search, lines), None)) is not None:
                return f"a line matches '{pattern.pattern}': {shorten(line)}", {}
        unmet = [pattern for pattern in unmet if not any(map(pattern.search, lines))]
        for matches in wanted:
            matches.add(lines)
        if not (unmet or rejected or wanted):
            break
    if unmet:
        return f"no line matches '{unmet[0].pattern}'", {}
    try:
        return None, {name: value for matches in wanted for name, value in matches.values()}
    except NoValue as error:
        return str(error), {}


def last_line(log: str) -> str:
    with open(log, "rb") as file:
        file.seek(max(0, file.seek(0, 2) - logs.OVERLAP))
        lines = logs.as_shown(file.read().decode(errors="replace")).strip().splitlines()
    return shorten(lines[-1]) if lines else ""
