"""Noting all that Python code in this process uses, from audit events and the interpreter's own records."""
# ruff: noqa: PTH118, PTH120

import contextlib
import functools
import os
import stat
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from outlast._pytest.common import audit
from outlast._pytest.common.descriptors import mapped_files
from outlast._pytest.compat.worker_checks import VariableReads
from outlast._pytest.inputs import lookups, states
from outlast._pytest.inputs.calls import Calls, functions_in
from outlast._pytest.inputs.children import Children
from outlast._pytest.inputs.network import Network
from outlast._pytest.inputs.paths import NoPath, absolute, status_of
from outlast._pytest.inputs.project import Owner, Project, file_of, source_of
from outlast._pytest.ipc.messages import Observed
from outlast._system.unpatched import real

_STARTS_A_CHILD = ("os.system", "os.spawn", "os.posix_spawn", "os.exec", "subprocess.Popen", "pty.spawn")
_PSUTIL = "-packages/psutil/"
_PASS_ON_THE_SIZE = ("stat", "lstat", "getsize")  # of the standard library's functions that call `os.stat`


class Observer:
    def __init__(self, project: Project, harmless_connections: Sequence[str] = ()) -> None:
        self.project = project
        self.began = real.file_clock()
        self.on_module: Callable[[], object] | None = None  # is called as each module of the project runs
        self._found = Observed()
        self._known: set[tuple[str, str]] = set()  # what has been noted, in this process or before its fork
        self._made: set[str] = set()  # by this process, so that reading them depends on nothing
        self._sources: dict[str, int] = {}  # when each file of code had last changed, as it was loaded
        self.modules: set[str] = set()  # the files of the project's modules
        self._module_names = set(sys.modules)
        self._is_testing = False
        self._since = self.began
        self._children = Children()
        self._calls = Calls(lambda file: project.owner(file) is Owner.PROJECT and file.endswith(".py"))
        self.network = Network(harmless_connections, self._children)
        self._note_what_is_loaded()
        listeners: dict[str, Callable[..., object]] = {
            "open": self._on_open,
            "exec": self._on_exec,
            "import": self._on_extension,
            "ctypes.dlopen": self._on_library,
            "ctypes.dlsym": self._on_symbol,
            "os.mkdir": self._on_mkdir,
            "os.rename": self._on_rename,
            "sqlite3.connect": self._on_database,
            "pathlib.Path.glob": self._on_glob,
            **dict.fromkeys(("os.listdir", "os.scandir"), functools.partial(self._on_path, states.LISTING)),
            **dict.fromkeys(("os.chdir", "os.remove"), functools.partial(self._on_path, states.EXISTS)),
            **dict.fromkeys(("os.fork", "os.forkpty"), self._on_fork),
            **dict.fromkeys(_STARTS_A_CHILD, self._on_child),
        }
        self._stops = [
            *(audit.listen(event, self._guarded(listener)) for event, listener in listeners.items()),
            audit.listen("object.__getattr__", self._on_attribute),
            lookups.listen(self._on_lookup),
            VariableReads(None, self._on_variable).close,
            self.network.close,
            self._calls.close,
        ]

    def close(self) -> None:
        while self._stops:
            self._stops.pop()()

    def begin_tests(self) -> None:
        """From now on this is a worker. What pytest reads for a test counts, and so do all children."""
        self._is_testing, self._since = True, real.file_clock()
        self._children.count_all()
        self.forget_opens()
        self.network.take_suspect()  # the connections so far are not the tests'
        lookups.Imports(self._on_import)

    def inherit(self, preloading: Observed) -> None:
        """Add what libraries have used as they were imported, before this process was forked."""
        self._found.read |= preloading.read | preloading.modules
        self._found.libraries += preloading.libraries
        self._found.answers |= preloading.answers
        if preloading.native:
            self.network.note_native_code()
        self._known |= {("mapped", path) for path in preloading.libraries}

    def forget_opens(self) -> None:
        self._found.opens.clear()

    def take(self) -> Observed:
        """What has been used for the first time since the last call."""
        for code in self._calls.take():
            self._note_function(code)
        self._note_unheard_modules()
        for path in mapped_files():
            if self._is_new("mapped", path) and not self._is_made_here(path):
                self._note_mapping(path)
        self._children.look()
        found, self._found = self._found, Observed()
        found.children = self._children.take("files")
        found.native, self._since = self.network.is_native, real.file_clock()
        return found

    def take_connection(self) -> str | None:
        """In words, how this process has talked to the outside since the last call, or may have."""
        self._children.look()
        if not self._is_testing:
            self.network.look_at_sockets()
        return self.network.take()

    # What came before

    def _note_what_is_loaded(self) -> None:
        """Note the modules of plugins, and of all that they import. Nobody has watched those, so all of each counts."""
        for path in {file for file in map(file_of, list(sys.modules)) if isinstance(file, str)}:
            owner = self.project.owner(path)
            if owner in (Owner.PYTHON, Owner.IMPORTER):
                continue
            self._found.read[path] = self.began
            self._note_extension(path)
            if owner is Owner.PROJECT and path.endswith("__init__.py"):  # it may have read its data
                with contextlib.suppress(OSError):
                    for name in self.project.entries(folder := os.path.dirname(path)):
                        if not name.endswith(".py"):
                            self._found.read[os.path.join(folder, name)] = self.began

    def _note_unheard_modules(self) -> None:
        """All of a module counts if its code names another file, as pytest's bytecode in a moved folder does."""
        names = sys.modules.keys() - self._module_names
        self._module_names |= names
        for path in (
            file for file in map(file_of, names) if isinstance(file, str) and file not in self.modules
        ):
            if self.project.owner(path) is Owner.PROJECT and (status := status_of(path)):
                self._note_read(path, status)

    # Helpers of the listeners

    def _guarded(self, listener: Callable[..., object]) -> Callable[..., None]:
        """Give the listener the frame that caused the event, and keep its errors from the suite."""
        frame_at = sys._getframe  # noqa: SLF001

        def guarded(*arguments: Any) -> None:
            try:
                listener(frame_at(2), *arguments)
            except Exception as error:
                self._lose_track(error)

        return guarded

    def _lose_track(self, error: Exception) -> None:
        if not isinstance(error, NoPath):
            self._found.obstacle = f"it could not be watched ({error!r})"

    def _is_new(self, kind: str, subject: str) -> bool:
        if (kind, subject) in self._known:
            return False
        self._known.add((kind, subject))
        return True

    def _asker(self, frame: FrameType | None) -> Owner:
        """For whom the standard library is at work, or psutil, which outlast uses too."""
        while frame:
            file = frame.f_code.co_filename
            if (owner := self.project.owner(file)) is not Owner.PYTHON and _PSUTIL not in file:
                return owner
            frame = frame.f_back
        return Owner.PROJECT  # a thread whose target is one of Python's own functions

    def _counts(self, frame: FrameType, path: str) -> bool:
        """Whether the suite is looking at this path, and not pytest on its way to the tests or their tracebacks."""
        asker = self._asker(frame)
        if asker is Owner.PYTEST:
            return self._is_testing and not path.endswith(".py")
        return asker in (Owner.PROJECT, Owner.LIBRARY)

    def _is_made_here(self, path: str) -> bool:
        while path not in self._made:
            if (parent := path.rpartition("/")[0]) == path or not parent:
                return False
            path = parent
        return True

    def _matters(self, path: str, status: os.stat_result | None) -> bool:
        if self.project.is_ignored(path) or self._is_made_here(path):
            return False
        if self.project.root.startswith(f"{path.rstrip('/')}/") and f"{path}/" != self.project.root:
            return False  # a folder above rootdir
        # What this run has put in the temporary folder, or would find in a folder that it has made there
        while self.project.is_temporary(path):
            if status := status or status_of(path):
                return status.st_ctime_ns < self.began
            path = path.rpartition("/")[0]
        return True

    def _note_answer(self, question: str, path: str) -> None:
        if self._is_new(question, path) and self._matters(path, status_of(path)):
            self._found.answers[question, path] = states.answer(self.project, question, path)

    def _note_read(self, path: str, status: os.stat_result | None) -> None:
        if status is None or not stat.S_ISREG(status.st_mode):
            self._note_answer(states.EXISTS, path)
        elif self._is_new("read", path) and self._matters(path, status):
            self._found.read[path] = status.st_ctime_ns

    def _note_mapping(self, path: str) -> None:
        status = status_of(path)
        if self._matters(path, status):
            self._found.read.setdefault(path, self._sources.get(path, self._since))
            self._found.libraries.append(path)

    def _note_extension(self, path: str) -> None:
        if path.endswith(".so") and self.project.owner(path) is not Owner.PYTHON and _PSUTIL not in path:
            self.network.note_native_code()

    def _note_function(self, code: CodeType) -> None:
        path = os.path.normpath(code.co_filename)
        if path in self.modules:
            self._found.functions.setdefault(path, []).append(code.co_firstlineno)

    def _note_written(self, path: str, is_made: bool) -> None:
        if is_made:
            self._made.add(path)
        if (
            path.startswith(self.project.root)
            and self._is_new("written", path)
            and not self.project.is_ignored(path)
        ):
            self._found.written.append(path)

    # Files

    def _on_open(self, frame: FrameType, file: Any, mode: object, flags: int) -> None:
        if isinstance(file, int):
            return
        path = absolute(file)
        status = status_of(path)
        if path.startswith(self.project.root) and (status or flags & os.O_CREAT):
            self._found.opens[path] = self._found.opens.get(path, 0) + 1
        access = flags & os.O_ACCMODE
        if source := source_of(path):
            self._before_import(source, bytecode=path, cached=status)
            return
        is_a_file = status is None or stat.S_ISREG(status.st_mode)  # `tempfile` opens its folder to write
        if is_a_file and (access != os.O_RDONLY or flags & os.O_CREAT):
            is_created = status is None and bool(flags & os.O_CREAT)
            needs_it_missing = flags & os.O_EXCL and not self.project.is_temporary(path)
            if needs_it_missing or (access == os.O_RDWR and not flags & (os.O_TRUNC | os.O_EXCL)):
                self._read_for(frame, path, status)
            self._note_written(path, is_made=is_created or flags & (os.O_TRUNC | os.O_EXCL) == os.O_TRUNC)
        else:
            self._read_for(frame, path, status)

    def _read_for(self, frame: FrameType, path: str, status: os.stat_result | None) -> None:
        if path.endswith(".py") and status:
            self._sources.setdefault(path, status.st_ctime_ns)
        if ("read", path) in self._known:
            return
        if self._counts(frame, path) or (not path.endswith(".py") and self._asker(frame) is Owner.IMPORTER):
            self._note_read(path, status)

    def _before_import(self, source: str, bytecode: str, cached: os.stat_result | None) -> None:
        if status := status_of(source):
            self._sources.setdefault(source, status.st_ctime_ns)
            # Python trusts bytecode for a file that was saved again within the second, at the same size.
            is_stale = cached and cached.st_mtime_ns <= status.st_mtime_ns
            if is_stale and self.project.owner(source) is Owner.PROJECT:
                with contextlib.suppress(OSError):
                    real.unlink(bytecode)

    def _on_exec(self, frame: FrameType, code: object) -> None:
        if type(code) is not CodeType or code.co_name != "<module>" or not code.co_filename.endswith(".py"):
            return
        path = absolute(code.co_filename)
        owner, status = self.project.owner(path), status_of(path)
        if owner not in (Owner.PROJECT, Owner.LIBRARY) or not status or not self._matters(path, status):
            return
        changed_at = self._sources.get(path, status.st_ctime_ns)
        if owner is Owner.LIBRARY or os.path.normpath(code.co_filename) != path:
            self._found.read.setdefault(path, changed_at)
            self._found.libraries.append(path)
            return
        self.modules.add(path)
        self._found.modules.setdefault(path, changed_at)
        self._calls.add_module(code)
        if self.on_module:
            self.on_module()

    def _on_extension(self, frame: FrameType, module: str, file: str | None, *_: object) -> None:
        if file:
            self._on_library(frame, file)
            self._note_extension(file)

    def _on_symbol(self, frame: FrameType, library: object, name: str) -> None:
        if self._asker(frame) in (Owner.PROJECT, Owner.LIBRARY):
            self.network.note_symbol(name)

    def _on_library(self, frame: FrameType, file: Any) -> None:
        """Note its time now, since the suite may have built it only just."""
        if status := status_of(path := absolute(file)):
            self._sources.setdefault(path, status.st_ctime_ns)
            self._note_read(path, status)

    def _on_path(self, question: str, frame: FrameType, file: Any, *_: object) -> None:
        if not isinstance(file, int) and self._counts(frame, path := absolute(file or ".")):
            self._note_answer(question, path)

    def _on_glob(self, frame: FrameType, folder: Any, pattern: Any) -> None:
        """From Python 3.13, a pattern's last part is looked up past `lookups` if it has no wildcard."""
        self._on_path(states.EXISTS, frame, f"{folder}/{pattern}")

    def _on_lookup(self, question: str, file: Any, frame: FrameType) -> None:
        try:
            if isinstance(file, int):
                return
            path = absolute(file)
            if frame.f_code.co_name == "checkcache":  # linecache has the text, which it will not read again
                self._read_for(frame, path, status_of(path))
            elif (question, path) not in self._known and self._counts(frame, path):
                self._note_answer(question if self._sees_the_size(frame) else _less(question), path)
        except Exception as error:
            self._lose_track(error)

    def _sees_the_size(self, frame: FrameType | None) -> bool:
        while frame and self.project.owner((code := frame.f_code).co_filename) is Owner.PYTHON:
            if code.co_name not in _PASS_ON_THE_SIZE:
                return False
            frame = frame.f_back
        return True

    def _on_import(self, folder: str, module: str) -> None:
        with contextlib.suppress(NoPath):
            path = os.path.join(absolute(folder or "."), module)
            if self.project.owner(f"{path}/") is Owner.PROJECT:
                self._note_answer(states.MODULE, path)

    def _on_mkdir(self, frame: FrameType, file: Any, *_: object) -> None:
        if status_of(path := absolute(file)) is None:
            self._note_written(path, is_made=True)

    def _on_rename(self, frame: FrameType, old: Any, new: Any, *_: object) -> None:
        self._read_for(frame, path := absolute(old), status_of(path))
        self._note_written(absolute(new), is_made=True)

    def _on_database(self, frame: FrameType, file: Any) -> None:
        name = os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else ""
        if name.startswith("file:"):
            name = name.removeprefix("file:").partition("?")[0]
        if name not in ("", ":memory:"):
            self._on_open(frame, name, None, os.O_RDWR | os.O_CREAT)

    # Code that is read, variables and children

    def _on_attribute(self, holder: object, name: str) -> None:
        """Count a function as run if its code is taken, as Numba, `torch.compile` and cloudpickle do."""
        if name != "__code__" or type(holder) is not FunctionType:
            return
        frame = sys._getframe(2)  # noqa: SLF001
        file = frame.f_code.co_filename
        if self.project.owner(file) in (Owner.PROJECT, Owner.LIBRARY) or file.endswith("/dis.py"):
            code = holder.__code__
            if self._is_new("code", f"{code.co_filename}:{code.co_firstlineno}"):
                for function in functions_in(code):
                    self._note_function(function)

    def _on_variable(self, name: str, frame: FrameType) -> None:
        # `os.get_exec_path` tries bytes too.
        if (
            type(name) is str
            and ("variable", name) not in self._known
            and self._asker(frame) is Owner.PROJECT
        ):
            self._known.add(("variable", name))
            self._found.variables.append(name)

    def _on_fork(self, frame: FrameType) -> None:
        """What a fork runs cannot be seen from here, so all of each module that it has counts."""
        if self._is_testing or self._asker(frame) is not Owner.OUTLAST:
            self._children.note()
            for path in self.modules:
                self._found.read.setdefault(path, self._sources.get(path, self._since))

    def _on_child(self, frame: FrameType, *arguments: Any) -> None:
        asker = self._asker(frame)
        # As they are imported, libraries ask programs such as `uname` and `ldconfig` about the machine.
        if self._is_testing or asker is Owner.PROJECT:
            self._children.note()
        if asker is Owner.OUTLAST:
            return
        words = [word for each in arguments[:2] for word in (each if type(each) is list else [each])]
        for word in words:
            path = os.fsdecode(word) if isinstance(word, str | os.PathLike) else ""
            if path.startswith("/") and (status := status_of(path)):
                self._note_read(os.path.normpath(path), status)


def _less(question: str) -> str:
    return states.EXISTS if question == states.SIZE else question
