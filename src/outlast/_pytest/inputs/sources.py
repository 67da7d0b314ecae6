"""What differs between two versions of a Python file: which functions' bodies, and whether what runs at import."""

import ast
import copy
import functools
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_Def = ast.FunctionDef | ast.AsyncFunctionDef
_HARMLESS_CALLS = frozenset(
    "range list tuple set frozenset dict sorted reversed zip enumerate len int float complex str bytes".split()  # noqa: SIM905
)
_TEST_CLASS = re.compile("^Test|Test(s|er|Case)?$")
_HARMLESS_DECORATORS = frozenset(("staticmethod", "classmethod", "property"))


class Function(NamedTuple):
    name: str  # such as Solver.factor
    occurrence: int  # among those of its name, as a property's getter and setter are


class Source:
    """A file's functions, and its *outline*: all else, with their signatures, decorators and docstrings.

    Comments, layout and line numbers are no part of either.
    """

    def __init__(self, text: bytes) -> None:
        """Raises `SyntaxError`, `ValueError` or `RecursionError` for a file that Python would not import."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._tree = ast.parse(text)
            compile(self._tree, "<source>", "exec", dont_inherit=True)
        self.at_line: dict[int, Function] = {}
        self._bodies: dict[Function, list[ast.stmt]] = {}
        self._counts: Counter[str] = Counter()
        self.imported: set[str] = set()  # each part of each name that it imports, or could
        self._take_bodies(self._tree, "")

    def _take_bodies(self, parent: ast.AST, prefix: str) -> None:
        """Move each function's body out of the tree, and leave in its place what can be seen without calling it."""
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, _Def):
                self._counts[name := prefix + node.name] += 1
                function = Function(name, self._counts[name])
                self.at_line[min(each.lineno for each in (node, *node.decorator_list))] = function
                self._take_bodies(node, f"{name}.")
                self._bodies[function] = node.body
                yields = (isinstance(each, ast.Yield | ast.YieldFrom) for each in _walk(node.body))
                visible = ast.get_docstring(node, clean=False), any(yields)
                node.body = [ast.Expr(ast.Constant(repr(visible)))]
            else:
                self.imported.update(_imported_by(node))
                self._take_bodies(node, f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix)

    @functools.cached_property
    def outline(self) -> str:
        return ast.dump(self._tree)

    def body(self, function: Function) -> list[str] | None:
        return list(map(ast.dump, self._bodies[function])) if function in self._bodies else None

    def effects(self, ran: Iterable[Function]) -> list[str]:
        """The part of a test module's outline that can act on other modules, as setting a library's global does.

        It leaves out statements that only bind a name, unless one that acts uses that name, or a function that `ran`
        at import.
        """
        statements = list(_statements(self._tree.body))
        acting = {each for each in statements if _acts(each)}
        used = _names_used([*acting, *(each for function in ran for each in self._bodies.get(function, ()))])
        while new := {each for each in statements if each not in acting and _binds(each, used)}:
            acting |= new
            used |= _names_used(new)
        if not acting:
            return []
        # An import's place among them decides what the imported module finds.
        return [ast.dump(each) for each in statements if each in acting or _is_import(each)]


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (each for node in nodes for each in ast.walk(node))


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.alias):
        return node.name.split(".")
    if isinstance(node, ast.ImportFrom):
        return (node.module or "").split(".")
    if isinstance(node, ast.Constant) and isinstance(node.value, str):  # for `importlib.import_module`
        return [node.value.rpartition(".")[2]]
    return []


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's statements, where a class is its header, and then each of its own."""
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            header = copy.copy(statement)
            header.body = []
            yield header
            yield from _statements(statement.body)
        else:
            yield statement


def _acts(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.AugAssign | ast.With | ast.Delete):
            return True
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return True
        if isinstance(node, ast.Call) and not _is_harmless(node.func, _HARMLESS_CALLS):
            return True
        if isinstance(node, _Def | ast.ClassDef):
            callees = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
            if not all(_is_harmless(each, _HARMLESS_DECORATORS) for each in callees):
                return True
        # A base class may keep a register of its subclasses.
        is_derived = isinstance(node, ast.ClassDef) and (node.bases or node.keywords)
        if is_derived and not _TEST_CLASS.search(vars(node)["name"]):
            return True
    return False


def _is_harmless(callee: ast.expr, builtins: frozenset[str]) -> bool:
    """Whether it is one of these built-ins, or one of pytest's functions, such as `pytest.mark.parametrize`."""
    if isinstance(callee, ast.Name):
        return callee.id in builtins
    while isinstance(callee, ast.Attribute):
        callee = callee.value
    return isinstance(callee, ast.Name) and callee.id == "pytest"


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _names_used(statements: Iterable[ast.stmt]) -> set[str]:
    nodes = list(_walk(statements))
    names = {each.id for each in nodes if isinstance(each, ast.Name)}
    return names | {each.attr for each in nodes if isinstance(each, ast.Attribute)}


def _binds(statement: ast.stmt, names: set[str]) -> bool:
    if names & {"globals", "vars", "locals", "eval", "exec", "modules"}:
        return True  # through these, any name can be used
    for node in ast.walk(statement):
        if isinstance(node, _Def | ast.ClassDef) and node.name in names:
            return True
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in names:
            return True
    return False
