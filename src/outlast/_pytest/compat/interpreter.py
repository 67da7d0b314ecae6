"""CPython's private parts: its exit handlers and its flags."""

import atexit
import subprocess
import weakref
from collections.abc import Callable
from typing import Any


def forget_exit_handlers() -> None:
    """Those from before the fork are the main process's to run, once."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


run_exit_handlers: Callable[[], None] = atexit._run_exitfuncs
flags: Callable[[], list[str]] = subprocess._args_from_interpreter_flags  # type: ignore[attr-defined]
