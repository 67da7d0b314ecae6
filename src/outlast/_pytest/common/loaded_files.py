"""Which files under rootdir a process has loaded, so that a resumed run can tell if one has changed."""

import os
import sys
from collections.abc import Callable
from types import CodeType

import pytest

from outlast._pytest.common import audit

# Those that `spec_from_file_location` loads, and modules that are dropped again, never show in `sys.modules`.
_by_path: list[str] = []


def watch_loads() -> Callable[[], None]:
    """Note each module that is run from now on. Returns a function that stops that."""

    def note(code: CodeType) -> None:
        if code.co_name == "<module>" and code.co_filename.endswith(".py"):
            _by_path.append(code.co_filename)

    return audit.listen("exec", note)


class LoadedFiles:
    def __init__(self, config: pytest.Config) -> None:
        self._root = os.path.join(config.rootpath, "")  # noqa: PTH118
        self._modules: set[str] = set()
        self._counts = (0, 0)

    def skip_loaded(self) -> None:
        self._modules, self._counts = set(sys.modules), (len(sys.modules), len(_by_path))

    def take_new(self) -> list[str]:
        """The files under rootdir that have been loaded since the last call. It is cheap if there are none."""
        if (counts := (len(sys.modules), len(_by_path))) == self._counts:
            return []
        names = set(sys.modules) - self._modules
        files = [*map(_file_of, names), *map(os.path.abspath, _by_path[self._counts[1] :])]
        self._modules |= names
        self._counts = counts
        return [file for file in files if isinstance(file, str) and file.startswith(self._root)]


def _file_of(module: str) -> object:
    # Not `getattr`, which would make a lazy module import itself.
    try:
        return object.__getattribute__(sys.modules[module], "__dict__")["__file__"]
    except (AttributeError, KeyError):
        return None
