"""Finding the statement round a line of a traceback, without parsing its file again for every failure.

pytest parses and walks the whole file of each entry, which is most of what a failure costs. Here the lines on which
statements start are found once in a run, and kept in a folder that all workers share.
"""

import array
import ast
import bisect
import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from _pytest._code import code, source

from outlast._system.unpatched import real

_LEAST_KEPT = 500  # characters. pytest also asks about single statements.
_find_range = source.getstatementrange_ast


def share_between_workers(folder: Path) -> None:
    known: dict[int, Sequence[int]] = {}

    def find_range(lineno: int, lines: Any, assertion: bool = False, astnode: Any = None) -> Any:
        text = str(lines)
        if len(text) < _LEAST_KEPT:
            return _find_range(lineno, lines, assertion, astnode)
        if (key := hash(text)) not in known:
            known[key] = _load_or_find(f"{folder}/statements{key}", text)
        # pytest still does the rest, on a tree that has only the statement and the next one.
        after = bisect.bisect_right(known[key], lineno)
        neighbours = known[key][max(after - 1, 0) : after + 1]
        tree = ast.Module([ast.Pass(lineno=start + 1, col_offset=0) for start in neighbours], [])
        return _find_range(lineno, lines, assertion, tree if after else None)

    source.getstatementrange_ast = code.getstatementrange_ast = find_range  # type: ignore[attr-defined, assignment]


def _load_or_find(path: str, text: str) -> Sequence[int]:
    with contextlib.suppress(OSError), real.FileIO(path) as file:
        return array.array("i", file.readall())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        starts = array.array("i", sorted(_starts(ast.parse(text, "source"))))
    draft = f"{path}.{real.getpid()}"
    with contextlib.suppress(OSError):
        with real.FileIO(real.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            is_whole = file.write(starts) == len(starts) * starts.itemsize
        if is_whole:
            real.rename(draft, path)
    return starts


def _starts(tree: ast.AST) -> Iterator[int]:
    """The lines, counted from 0, that pytest takes for the start of a statement."""
    pending: list[Any] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            yield node.lineno - 1
        for decorator in getattr(node, "decorator_list", ()):
            yield decorator.lineno - 1
        for field in ("body", "handlers", "cases", "orelse", "finalbody"):
            block = getattr(node, field, ())
            pending += block
            if block and field in ("orelse", "finalbody"):
                yield block[0].lineno - 2  # the line of its keyword
