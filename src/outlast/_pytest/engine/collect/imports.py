"""Which installed libraries the suite imports, and in what surroundings, in case they are to be preloaded."""

import contextlib
import os
import site
import sys
import sysconfig
from importlib.machinery import ExtensionFileLoader, SourceFileLoader, SourcelessFileLoader
from types import FrameType, ModuleType

import pytest

from outlast._pytest.compat import internals
from outlast._pytest.fork_server.import_plan import Import, ImportPlan, Surroundings, package_of
from outlast._system.unpatched import namespace_of

# Any other loader, such as pytest's for assertions or typeguard's, is there only once pytest has started.
_PLAIN_LOADERS = (SourceFileLoader, SourcelessFileLoader, ExtensionFileLoader)


class Imports:
    """Notes each import and its surroundings.

    A finder that finds nothing. Wrapping the import itself would show in tracebacks and move warnings.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._last = Surroundings.now()
        self._earlier = dict.fromkeys(sys.modules, self._last)  # by pytest and its plugins
        self._noted: dict[str, Surroundings] = {}
        self._sought = set(self._earlier)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._sought.add(name)
        frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        # What a package imports of itself follows from its own import.
        importer = frame.f_globals if frame else {}
        # A test module inside the package has pytest's loader.
        is_plain = type(importer.get("__loader__")) in _PLAIN_LOADERS
        if not is_plain or package_of(str(importer.get("__name__"))) != package_of(name):
            with contextlib.suppress(OSError):  # the working directory is gone
                if (now := Surroundings.now()) != self._last:
                    self._last = now
                self._noted.pop(name, None)  # the earlier search was only a look
                self._noted[name] = self._last

    def stop_watching(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def plan(self, per_worker_variables: frozenset[str], readers: dict[str, str]) -> ImportPlan:
        """Choose the modules to preload. `readers` has, for each of those variables, the module that has read it."""
        homes = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
        folders = tuple(f"{form(home)}{os.sep}" for home in homes for form in (str, os.path.realpath))
        modules = dict(sys.modules)
        forbidden = {
            name
            for name, module in modules.items()
            if package_of(name) not in self._sought or not self._is_library(name, module, folders)
        }
        plugins = {package_of(name) for name in forbidden & self._earlier.keys()} - {"_pytest"}
        earlier = {name: seen for name, seen in self._earlier.items() if package_of(name) not in plugins}
        left_out = {
            package_of(module): f"it reads {variable} at import"
            for variable, module in readers.items()
            if module not in forbidden
        }
        forbidden.update(left_out)
        imports = [
            Import(name, seen)
            for name, seen in (earlier | self._noted).items()
            if name in modules and forbidden.isdisjoint(_with_parents(name)) and _can_be_imported(name)
        ]
        return ImportPlan(imports, frozenset(forbidden), per_worker_variables, left_out)

    def _is_library(self, name: str, module: object, folders: tuple[str, ...]) -> bool:
        """Whether a module is an installed library's, and not the project's, a plugin, a test or a mock."""
        if not issubclass(type(module), ModuleType):
            return False
        contents = namespace_of(module)
        if not isinstance(file := contents.get("__file__"), str):
            return all(str(folder).startswith(folders) for folder in contents.get("__path__") or ())
        loader = getattr(contents.get("__spec__"), "loader", None)
        if loader is self._config.pluginmanager.rewrite_hook:
            # Some are rewritten only for their names, as scipy.stats._page_trend_test is.
            is_plain = name not in self._noted and not internals.is_marked_for_rewriting(self._config, name)
        else:
            is_plain = type(loader) in _PLAIN_LOADERS or loader is None or isinstance(loader, type)  # frozen
        return is_plain and file.startswith(folders)


def _can_be_imported(name: str) -> bool:
    """Cython's runtime modules cannot: they appear when the first extension is loaded."""
    return name != "__main__" and not name.startswith(("_cython_", "cython_runtime"))


def _with_parents(name: str) -> list[str]:
    return [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]
