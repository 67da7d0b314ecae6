"""Small, seeded edits of a project's files, of the kinds that people make."""

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

KINDS = ("body", "constant", "default", "decorator", "fixture", "data", "C source")
_OTHER_OPERATOR = {b"==": b"!=", b"!=": b"==", b"+": b"-", b"-": b"+", b"<": b">=", b">": b"<="}


class Edit(NamedTuple):
    kind: str
    file: Path
    start: int
    end: int
    new: bytes

    def __str__(self) -> str:
        line = self.file.read_bytes().count(b"\n", 0, self.start) + 1
        return f"{self.kind} at {self.file.name}:{line}"

    @contextlib.contextmanager
    def made(self) -> Iterator[None]:
        old = self.file.read_bytes()
        try:
            _save(self.file, old[: self.start] + self.new + old[self.end :])
            yield
        finally:
            _save(self.file, old)


def _save(file: Path, contents: bytes) -> None:
    file.write_bytes(contents)
    # Or the run that is the reference might take bytecode from the same second.
    for cached in file.parent.glob(f"__pycache__/{file.stem}.*"):
        cached.unlink()


def draw(files: Sequence[Path], count: int, seed: int, kinds: Sequence[str] = KINDS) -> list[Edit]:
    """Edits of each kind in turn, as far as the files have places for them."""
    random, places = Random(seed), [edit for file in sorted(files) for edit in _edits_of(file)]
    pools = [pool for kind in kinds if (pool := [edit for edit in places if edit.kind == kind])]
    for pool in pools:
        random.shuffle(pool)
    in_turn = (pool[place] for place in range(count) for pool in pools if place < len(pool))
    return [edit for _, edit in zip(range(count), in_turn, strict=False)]


def _edits_of(file: Path) -> Iterator[Edit]:
    text = file.read_bytes()
    if file.suffix == ".py":
        yield from _PythonFile(file, text).edits(ast.parse(text), "constant")
    elif file.suffix == ".c":
        for found in re.finditer(rb"^ +if \(.*? (==|!=|<|>) ", text, re.MULTILINE):
            yield Edit("C source", file, *found.span(1), _OTHER_OPERATOR[found[1]])
    else:
        for found in list(re.finditer(rb"[0-8a-y]", text))[:: max(len(text) // 50, 1)]:
            yield Edit("data", file, *found.span(), bytes([found[0][0] + 1]))


class _PythonFile:
    def __init__(self, file: Path, text: bytes) -> None:
        self._file, self._text = file, text
        self._lines = [0, *(found.end() for found in re.finditer(b"\n", text))]

    def _span(self, node: ast.AST) -> tuple[int, int]:
        return (
            self._lines[node.lineno - 1] + node.col_offset,
            self._lines[node.end_lineno - 1] + node.end_col_offset,
        )

    def edits(self, node: ast.AST, kind: str) -> Iterator[Edit]:
        if isinstance(node, ast.FunctionDef):
            is_fixture = any("fixture" in ast.unparse(each) for each in node.decorator_list)
            is_fixture |= node.name in ("setup_method", "setup_class", "setUp")
            for decorator in node.decorator_list:
                yield Edit("decorator", self._file, *self._span(decorator), b"(lambda function: function)")
            yield from self.edits(node.args, "default")
            for statement in node.body:
                yield from self.edits(statement, "fixture" if is_fixture else "body")
        elif isinstance(node, ast.Constant) and type(node.value) in (int, float, bool):
            other = not node.value if isinstance(node.value, bool) else node.value + 1
            yield Edit(kind, self._file, *self._span(node), repr(other).encode())
        elif not isinstance(node, ast.JoinedStr):
            if isinstance(node, ast.Return) and node.value:
                yield Edit(kind, self._file, *self._span(node), b"return None")
            if isinstance(node, ast.If):
                start, end = self._span(node.test)
                yield Edit(kind, self._file, start, end, b"not (" + self._text[start:end] + b")")
            for child in ast.iter_child_nodes(node):
                yield from self.edits(child, kind)
