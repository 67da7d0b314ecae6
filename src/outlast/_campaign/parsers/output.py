"""Reading a run's output. The runner has a supervisor do it, where a huge log or a slow pattern holds nobody up."""

# ruff: noqa: PTH123 (a supervisor does not load pathlib)

import errno
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from outlast._campaign import logs

Reading = tuple[str | None, dict[str, float]]  # why the run fails, if it does, and the metrics' values


class Search(NamedTuple):
    """What to look for in a run's output."""

    expect: Sequence[str] = ()
    reject: Sequence[str] = ()
    patterns: Mapping[str, str] = {}  # these three are by metric
    files: Mapping[str, tuple[str, str | None, str | None]] = {}  # a path, a key and a benchmark
    decimal_marks: Mapping[str, str] = {}


def read(log: str, folder: str, search: Search, again: bool = False) -> Reading:
    """Judge a run by its log, and by the result files in `folder`.

    A log that was cut holds only the lines that its own patterns wanted. Read `again`, it is as good as missing.
    """

    def on_cut() -> None:
        if again and (search.expect or search.reject or search.patterns):
            raise FileNotFoundError(errno.ENOENT, "it was cut", log)

    reason, values = _read_log(logs.lines(log, on_cut), search)
    if search.files and not reason:
        from outlast._campaign.parsers import result_files

        try:
            values = result_files.read(folder, search.files) | values
        except result_files.Unusable as error:
            return _shorten(str(error)), {}
    return reason, values


def _read_log(batches: Iterable[list[str]], search: Search) -> Reading:
    unmet = [re.compile(pattern) for pattern in search.expect]
    rejected = [re.compile(pattern) for pattern in search.reject]
    wanted = {name: re.compile(pattern) for name, pattern in search.patterns.items()}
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
    for name, text in search.patterns.items():
        if name not in found:
            return f"metric {name} is missing: no line matches '{text}'", {}
        try:
            values[name] = parse_number(found[name], search.decimal_marks.get(name))
        except ValueError as error:
            return f"metric {name} is '{_shorten(found[name])}', {error}", {}
    return None, values


def parse_number(text: str, decimal_mark: str | None) -> float:
    """A number as programs print it. A `ValueError` says why it is none, or how to settle which it is."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    with_point, with_comma = _with_mark(text, "."), _with_mark(text, ",")
    if decimal_mark is None and "," in text and with_comma is not None:
        if with_point is None:
            raise ValueError('which seems to have a decimal comma; if so, give the metric decimal = ","')
        raise ValueError(
            f'which may be {with_point:.15g} or {with_comma:.15g}; give the metric decimal = "." or ","'
        )
    value = with_comma if decimal_mark == "," else with_point
    if value is None or not math.isfinite(value):
        raise ValueError("not a finite number")
    return value


def _with_mark(text: str, mark: str) -> float | None:
    """The number if `mark` is its decimal mark. The other one, a space, `'` or `_` may then part its thousands."""
    other = "," if mark == "." else "."
    whole = rf"\d*|[1-9]\d{{0,2}}(?P<gap>[{other}'_\s\u2019])\d{{3}}(?:(?P=gap)\d{{3}})*"
    # Fortran writes D or Q for the exponent, and no letter at all before one of three digits.
    exponent = r"[edq](?P<power>[+-]?\d+)|(?<=\d{4})(?P<bare>[+-][1-3]\d\d)"
    found = re.fullmatch(rf"([+-]?)({whole})(?:[{mark}](?P<part>\d*))?(?:{exponent})?", text, re.IGNORECASE)
    if not found or not (found[2] or found["part"]) or (found["bare"] and not found["part"]):
        return None
    digits = re.sub(r"\D", "", found[2])
    return float(f"{found[1]}0{digits}.{found['part'] or 0}e{found['power'] or found['bare'] or 0}")


def last_line(log: str) -> str:
    with open(log, "rb") as file:
        file.seek(max(0, file.seek(0, 2) - logs.OVERLAP))
        lines = logs.as_shown(file.read().decode(errors="replace")).strip().splitlines()
    return _shorten(lines[-1]) if lines else ""


def _shorten(line: str) -> str:
    line = line.strip()
    return line if len(line) <= 300 else f"{line[:300]}..."
