"""CSV that pandas and spreadsheets read as it is."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from outlast._system.files import write_output
from outlast._system.text import visible

Field = str | bool | int | float | None

# Spreadsheets skip leading blanks, and some take the full-width forms of these signs too.
_FORMULA = re.compile(r"[\t\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_ROWS_AT_ONCE = 1000


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Field]]) -> None:
    # Without the byte order mark, Excel reads UTF-8 as the local code page.
    write_output(path, itertools.chain(["\ufeff".encode()], _encoded(itertools.chain([header], rows))))


def as_text(text: str) -> str:
    if not text.isprintable():
        text = visible(text)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _encoded(rows: Iterator[Sequence[Field]]) -> Iterator[bytes]:
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        buffer = io.StringIO()
        csv.writer(buffer).writerows([_field(value) for value in row] for row in batch)
        yield buffer.getvalue().encode()


def _field(value: Field) -> Field:
    if isinstance(value, str):
        return as_text(value)
    return str(value).lower() if isinstance(value, bool) else value
