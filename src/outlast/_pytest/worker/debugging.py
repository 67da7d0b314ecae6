"""Debugging a test in a worker: no timeout may end it, and only one worker at a time may have the terminal."""

import fcntl
import os
import sys
from pathlib import Path
from typing import Any

import pytest

from outlast._pytest.common import audit
from outlast._pytest.ipc.scratch import AT_A_PROMPT, DEBUGGED
from outlast._system.unpatched import real

_TIME_TO_CLEAR = 0.3  # seconds, for the live display to make way
_NO_INPUT = (
    "the debugger has no input to read. To get a prompt, run this test from a terminal, on this machine, "
    "or with --no-outlast"
)


class Debugging:
    """A plugin that marks the running test in the worker's status row once a debugger has it."""

    _lock: int | None = None

    def connect(self, row: "memoryview[float]", scratch: Path) -> None:
        self._row, self._scratch = row, scratch
        audit.listen("builtins.breakpoint", self._on_breakpoint)

    def begin_test(self) -> None:
        self._unlock()
        # PyCharm and VS Code both debug through pydevd, and can stop a test anywhere.
        find_debugger = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
        self._row[DEBUGGED] = bool(find_debugger and find_debugger())

    def pytest_enter_pdb(self, pdb: Any) -> None:
        self._row[DEBUGGED] = AT_A_PROMPT
        if self._lock is None:
            self._lock = real.open(self._scratch / "debugger", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        if os.isatty(0):
            real.sleep(_TIME_TO_CLEAR)
        else:
            pdb.do_EOF = lambda _: pytest.fail(_NO_INPUT, pytrace=False)  # and not with a bare BdbQuit

    def pytest_leave_pdb(self, pdb: Any) -> None:
        if not getattr(pdb, "breaks", None):  # or else it may prompt again, and no hook would say so
            self._unlock()
            self._row[DEBUGGED] = True

    def _unlock(self) -> None:
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            real.close(self._lock)
            self._lock = None

    def _on_breakpoint(self, _: object) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            self._row[DEBUGGED] = max(self._row[DEBUGGED], True)
