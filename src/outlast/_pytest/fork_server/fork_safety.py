"""Noticing, while the suite is imported, whatever makes forking it unsafe."""

import contextlib
import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outlast._pytest.compat.known_plugins import KNOWN
from outlast._system.unpatched import real

_TASKS = Path("/proc/self/task")
# Threads whose libraries start them again, or do without them, after a fork.
_HARMLESS_CLASSES = ("tqdm._monitor",)
_HARMLESS_NAMES = ("jemalloc_bg_thd", "polars-ooc-clea")
_CUDA_NOT_INITIALISED = 3


class ForkSafety:
    """Watches for threads, a CUDA driver, and reads of what differs between workers."""

    def __init__(self, variables: frozenset[str] | None) -> None:
        """`variables` differ from worker to worker, so a value read now would be wrong in a fork. None is all."""
        self.readers: dict[str, str] = {}  # by variable
        self._born: dict[int | str | None, str] = dict.fromkeys(_threads(), "")
        self._cuda: str | None = None
        self._plain_environ = type(os.environ)
        os.environ.__class__ = _watching(self._plain_environ, variables, self.readers)

    def look(self, place: str) -> bool:
        """Blame `place` for whatever is new since the last look. Returns whether anything is."""
        new = [thread for thread in _threads() if thread not in self._born]
        for thread in new:
            self._born[thread] = place
            self._born.setdefault(_name_of(thread), place)  # gRPC replaces its threads at a fork
        if self._cuda is None and _cuda_is_initialised():
            self._cuda = place
            return True
        return bool(new)

    def stop_watching(self) -> None:
        os.environ.__class__ = self._plain_environ

    def python_thread(self) -> str | None:
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and type(thread).__module__ not in _HARMLESS_CLASSES:
                return f"a Python thread ({thread.name}) was started{self._by(thread.native_id)}"
        return None

    def native(self) -> str | None:
        """To be asked after a fork, for which pools such as OpenBLAS's have stopped their threads."""
        if self._cuda is not None:
            return f"CUDA was initialised by {self._cuda}"
        if self._native_threads():
            real.sleep(0.01)  # a thread is listed for a moment after it was joined
        if not (threads := self._native_threads()):
            return None
        first = min(threads)
        name = threads[first]
        if name == _name_of(os.getpid()):
            name = "GNU OpenMP is loaded" if b"libgomp" in Path("/proc/self/maps").read_bytes() else "unnamed"
        return f"native threads ({name}) were started{self._by(first) or self._by(threads[first])}"

    def _native_threads(self) -> dict[int, str]:
        python = {thread.native_id for thread in threading.enumerate()} | {os.getpid()}
        names = {thread: _name_of(thread) for thread in _threads() if thread not in python}
        return {thread: name for thread, name in names.items() if name and name not in _HARMLESS_NAMES}

    def _by(self, thread: int | str | None) -> str:
        place = self._born.get(thread)
        return f" by {place}" if place else ""


def reason_against_any_fork() -> str | None:
    """Even of a fresh interpreter."""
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


def _cuda_is_initialised() -> bool:
    probe = getattr(
        sys.modules.get("torch.cuda") or getattr(sys.modules.get("torch"), "cuda", None),
        "is_initialized",
        None,
    )
    if callable(probe) and probe() is True:
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != _CUDA_NOT_INITIALISED)
    except (OSError, AttributeError):
        return False


def _watching(plain: Any, variables: frozenset[str] | None, readers: dict[str, str]) -> type:
    being_copied: set[str] = set()

    class Watching(plain):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            being_copied.clear()
            for key in plain.__iter__(self):
                if variables is None or key in variables:
                    being_copied.add(key)
                yield key

        def __getitem__(self, key: str) -> Any:
            if key in being_copied:
                being_copied.remove(key)
            elif variables is None or key in variables:
                frame = sys._getframe(1)  # noqa: SLF001
                while frame.f_back and frame.f_globals.get("__name__") in (
                    "os",
                    "collections.abc",
                    "_collections_abc",
                ):
                    frame = frame.f_back
                module = str(frame.f_globals.get("__name__"))
                if module.partition(".")[0] not in KNOWN:
                    readers.setdefault(key, module)
            return plain.__getitem__(self, key)

    return Watching
