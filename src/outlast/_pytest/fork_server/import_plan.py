"""What the main process tells a preloading fork server: which libraries to import, and what each is to find."""

import os
import sys
from types import FunctionType
from typing import NamedTuple

# The modules whose functions and classes gevent, freezegun and conftest files replace before they import a library.
_PATCHED = (
    *("_thread", "asyncio", "builtins", "ctypes", "datetime", "multiprocessing", "os", "platform", "queue"),
    *("random", "select", "selectors", "signal", "socket", "ssl", "subprocess", "threading", "time", "uuid"),
)
_NO_PATCH = {*sys.stdlib_module_names, "_pytest", "outlast", "None"} - {"unittest"}
_seen: dict[str, tuple[list[int], frozenset[str]]] = {}


class Surroundings(NamedTuple):
    """What a library can see of the process that imports it."""

    environment: dict[bytes, bytes]
    path: list[str]
    folder: str
    dlopen_flags: int
    patches: frozenset[str]

    @classmethod
    def now(cls) -> "Surroundings":
        return cls(dict(os.environb), list(sys.path), os.getcwd(), sys.getdlopenflags(), patches())  # noqa: PTH109

    def enter(self) -> None:
        """Give this process these surroundings, but for the patches, which only the suite's own code can make."""
        for name in os.environb.keys() - self.environment.keys():
            del os.environb[name]
        os.environb.update(self.environment.items() - os.environb.items())
        sys.path[:] = self.path
        os.chdir(self.folder)
        sys.setdlopenflags(self.dlopen_flags)


class Import(NamedTuple):
    module: str
    surroundings: Surroundings


class ImportPlan(NamedTuple):
    imports: list[Import]  # in order
    forbidden: frozenset[str]  # modules that only a worker may import
    per_worker_variables: frozenset[str]
    left_out: dict[str, str]  # why, by module


def package_of(module: str) -> str:
    return module.partition(".")[0]


def patches() -> frozenset[str]:
    """The standard library's functions and classes that somebody has replaced."""
    for name in _PATCHED:
        contents = vars(sys.modules[name]) if hasattr(sys.modules.get(name), "__dict__") else {}
        identities = list(map(id, contents.values()))
        if name not in _seen or _seen[name][0] != identities:
            foreign = (key for key, value in list(contents.items()) if _origin(value) not in _NO_PATCH)
            _seen[name] = identities, frozenset(f"{name}.{key}" for key in foreign)
    return frozenset().union(*(found for _, found in _seen.values()))


def _origin(value: object) -> str:
    if type(value) is FunctionType:  # `functools.wraps` forges its `__module__`
        return package_of(str(value.__globals__.get("__name__")))
    kind = value if issubclass(type(value), type) else type(value)
    return package_of(str(kind.__module__)) if callable(value) else "None"
