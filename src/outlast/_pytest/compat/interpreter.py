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


def forget_exit_handlers() -> None:
    """Those from before the fork are the main process's to run, once."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


def wait_for_threads() -> None:
    """Looked up now, as the interpreter does: eventlet and gevent put their own in its place."""
    threading._shutdown()  # type: ignore[attr-defined]


run_exit_handlers: Callable[[], None] = atexit._run_exitfuncs
flags: Callable[[], list[str]] = subprocess._args_from_interpreter_flags  # type: ignore[attr-defined]
_exit: Callable[[int], NoReturn] = ctypes.PyDLL(None).exit  # which keeps daemon threads off the GIL


def exit_through_c(code: int) -> NoReturn:
    """It runs C's exit handlers, through which sanitizers and gcov report."""
    # LeakSanitizer cannot see Python's stacks, and would take what only they hold for leaked.
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    _held = [(frame, dict(frame.f_locals)) for stack in stacks for frame, _ in stack]
    _exit(code)
