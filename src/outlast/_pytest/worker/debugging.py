"""Noticing that somebody is debugging a test, which no timeout may then end."""

import os
import sys

from outlast._pytest.common import audit
from outlast._pytest.ipc.scratch import DEBUGGED


class Debugging:
    """A plugin that marks the running test in the worker's status row once a debugger has it."""

    def connect(self, row: "memoryview[float]") -> None:
        self._row = row
        audit.listen("builtins.breakpoint", self._on_breakpoint)

    def begin_test(self) -> None:
        # PyCharm and VS Code both debug through pydevd, and can stop a test anywhere.
        find_debugger = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
        self._row[DEBUGGED] = bool(find_debugger and find_debugger())

    def pytest_enter_pdb(self) -> None:
        self._row[DEBUGGED] = True

    def _on_breakpoint(self, _: object) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            self._row[DEBUGGED] = True
