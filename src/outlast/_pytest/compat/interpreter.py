"""CPython's private parts: how it exits, and its flags."""

import atexit
import ctypes
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NoReturn


def exit_handlers() -> list[Callable[..., object]]:
    """List the registered exit handlers.

    `atexit` has no list to read, but it compares each handler with one that is to be unregistered.
    """
    found: list[Any] = []

    class Collector:
        __hash__ = None  # type: ignore[assignment]

        def __eq__(self, handler: object) -> bool:
            found.append(handler)
            return False

    atexit.unregister(Collector())  # type: ignore[arg-type]
    return found


def set_finalizers_aside() -> list[Any]:
    """Have the `weakref.finalize` objects that exist now wait for `restore_finalizers`, and later ones not."""
    finalize: Any = weakref.finalize
    older = [finalizer for finalizer in list(finalize._registry) if finalizer.atexit]
    for finalizer in older:
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    return older


def restore_finalizers(older: list[Any]) -> None:
    weakref.finalize._shutdown = False  # type: ignore[attr-defined]
    for finalizer in older:
        finalizer.atexit = True


def join_child_processes() -> None:
    """Call multiprocessing's exit handler, which acts only on what this very process has started."""
    if util := sys.modules.get("multiprocessing.util"):
        util._exit_function()


def is_profiled() -> bool:
    """Whether a profiler such as cProfile is at work. From Python 3.12 on, that one uses `sys.monitoring`."""
    monitoring = getattr(sys, "monitoring", None)
    return bool(sys.getprofile() or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID)))


def wait_for_threads() -> None:
    """Wait for the threads that are not daemons. eventlet and gevent replace the function, so it is looked up now."""
    threading._shutdown()  # type: ignore[attr-defined]


run_exit_handlers: Callable[[], None] = atexit._run_exitfuncs
flags: Callable[[], list[str]] = subprocess._args_from_interpreter_flags  # type: ignore[attr-defined]
_libc = ctypes.PyDLL(None)  # whose calls keep daemon threads off the GIL
_exit: Callable[[int], NoReturn] = _libc.exit
_shut_down: Callable[[int], NoReturn] = ctypes.pythonapi.Py_Exit
_check_for_leaks = getattr(_libc, "__lsan_do_leak_check", None)


def exit_through_c(code: int) -> NoReturn:
    """Exit through C's handlers, in which sanitizers and gcov report, but finalise no Python object."""
    _let_leak_sanitizer_look()
    _exit(code)


def shut_down(code: int) -> NoReturn:
    """Finalise the interpreter and exit, as it does when its program has returned."""
    _let_leak_sanitizer_look()
    _shut_down(code)


def _let_leak_sanitizer_look() -> None:
    """Run LeakSanitizer's check now, if it is loaded.

    It cannot see Python's stacks, which a worker never leaves, and would take what only they hold for leaked.
    """
    if _check_for_leaks:
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        _held = [(frame, dict(frame.f_locals)) for stack in stacks for frame, _ in stack]
        _check_for_leaks()
