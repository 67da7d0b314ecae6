"""Importing the suite's libraries in a fresh interpreter, for as long as that leaves it safe to fork."""

import importlib
import os
import sys
import warnings

from outlast._pytest.common import heap
from outlast._pytest.common.descriptors import loaded_code
from outlast._pytest.common.forking import fork
from outlast._pytest.common.open_files import OpenFiles
from outlast._pytest.common.output import output_discarded
from outlast._pytest.compat import warm_up
from outlast._pytest.ending import stand_ins
from outlast._pytest.fork_server.fork_safety import ForkSafety
from outlast._pytest.fork_server.import_plan import ImportPlan, Surroundings, package_of, patches
from outlast._pytest.worker.preload_check import Libraries
from outlast._system import processes, reaper
from outlast._system.unpatched import real

_MOST_RESTARTS = 3  # each imports everything before it again


class UnsafeImport(Exception):
    """An import cannot be undone, so the process must start again, with this plan."""

    def __init__(self, plan: ImportPlan) -> None:
        self.plan = plan


class _Forbidden(BaseException):
    """A library imports what only a worker may. This must get past its `except Exception`."""


class Preloader:
    def __init__(self, plan: ImportPlan) -> None:
        self._plan, self._forbidden = plan, set(plan.forbidden)
        self._refused: str | None = None
        self._safety = ForkSafety(None)
        self.open_files = OpenFiles()
        self.variables_set: dict[bytes, bytes] = {}  # by the libraries, as they were imported

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the first finder, it stops a library from importing the project, or a plugin of pytest's."""
        importing = sys._getframe(1).f_back  # noqa: SLF001
        if name in self._forbidden and importing and importing.f_globals.get("__name__") != "importlib.util":
            self._refused = name
            raise _Forbidden

    def load(self, restarts: int) -> Libraries:
        """Import the libraries, and make this process cheap to fork. Raises `UnsafeImport`."""
        pythons_own, thresholds = loaded_code(), heap.RaisedThresholds()
        with output_discarded():  # the process that has collected the suite has shown it
            self._import_all(restarts)
        # So that each fork has only the suite's modules to go through.
        stand_ins.find_names()
        warm_up.index_modules()
        thresholds.restore()
        heap.freeze()
        loaded = (package_of(module) for module, _ in self._plan.imports if module in sys.modules)
        packages = [name for name in dict.fromkeys(loaded) if name not in sys.stdlib_module_names]
        return Libraries(packages, set(self._safety.readers), loaded_code() - pythons_own)

    def _import_all(self, restarts: int) -> None:
        start, added_paths = Surroundings.now(), []
        sys.meta_path.insert(0, self)
        # pytest, too, drops the warning filters that are added while it collects.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for position, (module, seen) in enumerate(self._plan.imports):
                if module in sys.modules:
                    continue
                if seen.patches - patches():
                    self._forbidden.add(module)
                elif fault := self._import(module, seen):
                    raise UnsafeImport(self._without(position, fault, restarts))
                else:
                    added_paths += [entry for entry in sys.path if entry not in seen.path]
                    self.variables_set.update(os.environb.items() - seen.environment.items())
        sys.meta_path.remove(self)
        self._safety.stop_watching()
        start._replace(path=start.path + added_paths).enter()

    def _import(self, module: str, seen: Surroundings) -> str | None:
        """Import a module. Returns why that was a mistake, or None if the process is still safe to fork."""
        try:
            seen.enter()
            importlib.import_module(module)
        except BaseException as error:
            if not self._refused:
                return f"its import raised {type(error).__name__}"
        if self._refused:
            return f"it imports {self._refused}"
        if read := self._plan.per_worker_variables & self._safety.readers.keys():
            return f"it reads {min(read)} at import"
        if processes.has_children():
            processes.end_descendants(grace=0)
            reaper.reap()
            return "it starts a process at import"
        self.open_files.look("its import")
        if self._safety.look("its import"):
            real.waitpid(fork(lambda: None), 0)  # for which pools such as OpenBLAS's stop their threads
            if threads := self._safety.python_thread() or self._safety.native_threads():
                return threads
        return self.open_files.anything_shared()

    def _without(self, position: int, fault: str, restarts: int) -> ImportPlan:
        imports = self._plan.imports
        package = package_of(imports[position].module)
        kept = imports[:position]
        if restarts < _MOST_RESTARTS:
            kept += [each for each in imports[position:] if package_of(each.module) != package]
        return self._plan._replace(
            imports=kept,
            forbidden=self._plan.forbidden | {imports[position].module},
            left_out=self._plan.left_out | {imports[position].module: fault},
        )
