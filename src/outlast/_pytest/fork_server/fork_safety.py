"""Noticing, while the suite is imported, whatever makes forking it unsafe."""

import contextlib
import ctypes
import os
import re
import sys
import threading
from pathlib import Path
from types import FrameType

from outlast._pytest.common import audit
from outlast._pytest.compat import xdist
from outlast._pytest.compat.worker_checks import VariableReads, files_on_stack, module_at
from outlast._system import processes
from outlast._system.unpatched import real

_TASKS = Path("/proc/self/task")
# Threads whose libraries start them again, or do without them, after a fork.
_HARMLESS_CLASSES = ("tqdm._monitor",)
_HARMLESS_NAMES = ("jemalloc_bg_thd", "polars-ooc-clea")


class ForkSafety:
    """Watches for threads, child processes, and reads of what differs between workers."""

    def __init__(self, variables: frozenset[str] | None) -> None:
        """`variables` differ from worker to worker, so a value read now would be wrong in a fork. None is all."""
        self.readers: dict[str, str] = {}  # the first module to read each variable
        self._born: dict[int | str | None, str] = dict.fromkeys(_threads(), "")
        self.reader_files: set[str] = set()  # of all code that was running when the worker's name was read
        self._children: dict[int, str] = {}  # what started each, by its id
        self._has_children = False
        self._reads = VariableReads(variables, self._note_read)

    def _note_read(self, variable: str, frame: FrameType) -> None:
        self.readers.setdefault(variable, module_at(frame))
        if variable == xdist.WORKER:
            self.reader_files |= files_on_stack(frame)

    def look(self, place: str) -> bool:
        """Blame `place` for whatever is new since the last look. Returns whether any thread is."""
        new = [thread for thread in _threads() if thread not in self._born]
        for thread in new:
            self._born[thread] = place
            self._born.setdefault(_name_of(thread), place)  # gRPC replaces its threads at a fork
        self._has_children = processes.has_children()
        self._children = {
            pid: self._children.get(pid, place) for pid in processes.child_pids(os.getpid()) or ()
        }
        return bool(new)

    def stop_watching(self) -> None:
        self._reads.close()

    def python_thread(self) -> str | None:
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and type(thread).__module__ not in _HARMLESS_CLASSES:
                return f"a Python thread ({thread.name}) was started{self._by(thread.native_id)}"
        return None

    def child_process(self) -> str | None:
        """Name a child of the last look, if any.

        A fork cannot wait for it, and Python then takes it to have exited 0.
        """
        if not self._has_children:
            return None
        return f"a child process was started by {next(iter(self._children.values()), 'the suite')}"

    def native_threads(self) -> str | None:
        """Name a thread that is not Python's, if any.

        Ask after a fork, for which pools such as OpenBLAS's stop theirs.
        """
        if self._other_threads():
            real.sleep(0.01)  # a thread is listed for a moment after it was joined
        if not (threads := self._other_threads()):
            return None
        first = min(threads)
        name = threads[first]
        if name == _name_of(os.getpid()):
            name = "GNU OpenMP is loaded" if b"libgomp" in Path("/proc/self/maps").read_bytes() else "unnamed"
        return f"native threads ({name}) were started{self._by(first) or self._by(threads[first])}"

    def _other_threads(self) -> dict[int, str]:
        # eventlet's stand-in for the main thread has no id.
        python = {getattr(thread, "native_id", None) for thread in threading.enumerate()} | {os.getpid()}
        names = {thread: _name_of(thread) for thread in _threads() if thread not in python}
        return {thread: name for thread, name in names.items() if name and name not in _HARMLESS_NAMES}

    def _by(self, thread: int | str | None) -> str:
        place = self._born.get(thread)
        return f" by {place}" if place else ""


class TemporaryNames:
    """Notes the temporary files and folders that a suite makes at import, and that all forks then share."""

    def __init__(self, root: Path) -> None:
        self.found: dict[str, str] = {}  # the call that made one, by file and line
        self._root = f"{root}{os.sep}"
        self._stops = [audit.listen(event, self._note) for event in ("tempfile.mkdtemp", "tempfile.mkstemp")]

    def _note(self, _: object) -> None:
        frame: FrameType = sys._getframe(2)  # noqa: SLF001
        function = ""
        while frame.f_back and frame.f_globals.get("__name__") == "tempfile":
            function, frame = frame.f_code.co_qualname.removesuffix(".__init__"), frame.f_back
        file = frame.f_code.co_filename
        if file.startswith(self._root) and "site-packages" not in file:
            self.found[f"{file.removeprefix(self._root)}:{frame.f_lineno}"] = f"tempfile.{function}()"

    def stop_watching(self) -> None:
        for stop in self._stops:
            stop()


def reason_against_any_fork() -> str | None:
    """Why not even a fresh interpreter can be forked here, if that is so."""
    if sys.platform == "darwin":
        return "system libraries on macOS do not survive a fork"
    options = os.environ.get("ASAN_OPTIONS", "") + os.environ.get("LSAN_OPTIONS", "")
    if hasattr(ctypes.CDLL(None), "__lsan_do_leak_check") and not re.search(
        "detect_leaks=(0|false|no)", options
    ):
        return "LeakSanitizer would report the locks that Python leaks in a fork"
    return None


def _threads() -> list[int]:
    return [int(task) for task in os.listdir(_TASKS)] if sys.platform == "linux" else []  # noqa: PTH208


def _name_of(thread: int) -> str:
    with contextlib.suppress(OSError):
        return (_TASKS / str(thread) / "comm").read_text(errors="replace").strip()
    return ""
