"""From the bytes of a campaign file to a `Spec`, or to a mistake that names its key."""

import contextlib
import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import msgspec

from outlast._campaign.config.spec import Site, Spec
from outlast._campaign.config.values import Number, Table, decode_custom
from outlast._system.errors import BadInput

T = TypeVar("T", bound=Table)

LARGEST_FILE = 10_000_000

# tomllib's time and memory grow with the square of a key's parts.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")


class Mistake(Exception):
    """Something wrong in the file. `key` is empty if it concerns the file as a whole."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"{key}: {cause}" if key else cause)


@contextlib.contextmanager
def mistakes_in(file: Path | str) -> Iterator[None]:
    """Turn a `Mistake` into the message that the user gets."""
    try:
        yield
    except Mistake as mistake:
        raise BadInput(f"{file}: {mistake}") from None


def nearest(word: str, known: Iterable[str]) -> str:
    """A clause for the end of a message, which suggests the known word that was meant, or lists them."""
    names = list(known)
    if close := difflib.get_close_matches(word[:200], names[:2000], n=1):
        return f"; did you mean `{close[0]}`?"
    return f"; there are: {', '.join(names[:40])}" if names else ""


def read_spec(path: Path) -> tuple[Spec, dict[str, Any]]:
    """The campaign, and the document that it was made from, which shows the keys that were written."""
    return _read(path, Spec, "no such file; `outlast init` writes a starter campaign")


def read_site(path: Path) -> Site:
    return _read(path, Site, "no such site file")[0]


def _read(path: Path, kind: type[T], if_missing: str) -> tuple[T, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except FileNotFoundError:
        raise Mistake("", if_missing) from None
    except OSError as error:
        raise Mistake("", error.strerror or str(error)) from None
    if len(content) > LARGEST_FILE:
        raise Mistake("", "a campaign or site file may hold at most 10 MB")
    try:
        text = content.decode("utf-8-sig")
        if found := _ENDLESS_KEY.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise Mistake("", f"line {line} has a key of over 100 dotted parts")
        document = tomllib.loads(text, parse_float=Number.parse)
        _check_texts(document, "")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Mistake("", f"line {line} is not UTF-8, which TOML requires; save the file as UTF-8") from None
    except ValueError as error:
        raise Mistake("", f"not valid TOML: {error}{_quoted_line(content, str(error))}") from None
    except RecursionError:
        raise Mistake("", "not valid TOML: nested too deeply") from None
    try:
        return _convert(document, kind), document
    except msgspec.ValidationError as error:
        raise _locate(document, kind, str(error)) from None


def _quoted_line(content: bytes, message: str) -> str:
    """The line that a TOML error names, with escapes for what the eye would miss, such as a no-break space."""
    found = re.search(r"\(at line (\d+), column \d+\)$", message)
    line = content.decode("utf-8-sig").split("\n")[int(found[1]) - 1] if found else ""
    return f": {line.strip()[:200]!r}" if line else ""


def _convert(document: dict[str, Any], kind: type[T]) -> T:
    return msgspec.convert(document, kind, dec_hook=decode_custom)


def _check_texts(node: object, key: str) -> None:
    if isinstance(node, dict):
        for name, child in node.items():
            _check_texts(child, f"{key}.{name}" if key else name)
    elif isinstance(node, list):
        for child in node:
            _check_texts(child, key)
    elif isinstance(node, str) and "\0" in node:
        raise Mistake(key, "holds a NUL character, which no command or variable can")
    elif isinstance(node, str):
        try:
            os.fsencode(node)
        except UnicodeEncodeError as error:
            raise Mistake(key, f"cannot be written as {error.encoding}; use a UTF-8 locale") from None


def _locate(document: dict[str, Any], kind: type[Table], message: str) -> Mistake:
    """msgspec writes `[...]` for a name that the user chose. Find those names, spoiling the document."""
    found = re.fullmatch(r"(.*) - at `\$([\w.\[\]]*)`", message, re.DOTALL)
    cause, path = found.groups() if found else (message, "")
    node: Any = document
    key = ""
    table, types = kind, list[Any]()
    for name, index in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", path):
        if name:
            types = list(_parts(get_type_hints(table)[name]))
            table = next((each for each in types if hasattr(each, "__struct_fields__")), table)
        if index.isdigit():
            key, node = f"{key}[{index}]", node[int(index)]
        else:
            name = name or _culprit(document, kind, node, message)
            key, node = f"{key}.{name}", node[name]
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        key, cause = f"{key}.{unknown[1]}", f"unknown key{nearest(unknown[1], table.__struct_fields__)}"
    elif missing := re.fullmatch(r"Object missing required field `(.*)`", cause):
        key, cause = f"{key}.{missing[1]}", "is missing"
    elif invalid := re.fullmatch(r"Invalid enum value (.*)", cause, re.DOTALL):
        choices = [each for each in types if isinstance(each, str)]
        neither = f"neither {choices[0]!r} nor {choices[1]!r}"
        cause = f"{invalid[1]} is {neither if len(choices) == 2 else 'none of ' + ', '.join(choices)}"
    elif cause.startswith("Expected"):
        cause = "e" + cause[1:].replace(" | null", "").replace("object", "table").replace("Number", "float")
    return Mistake(key.removeprefix("."), cause)


def _parts(annotation: Any) -> Iterator[Any]:
    """A type, and all the types and literal values within it."""
    yield annotation
    for each in get_args(annotation):
        yield from _parts(each)


def _culprit(document: dict[str, Any], kind: type[Table], table: dict[str, Any], message: str) -> str:
    """Halve `table` until only the entry that gives `message` is left."""
    while len(table) > 1:
        later = [table.popitem() for _ in range(len(table) // 2)]
        try:
            _convert(document, kind)
        except msgspec.ValidationError as error:
            if str(error) == message:
                continue
        table.clear()
        table.update(reversed(later))
    return next(iter(table))
