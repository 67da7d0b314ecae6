"""Names that a suite makes at import to have them to itself, and that every fork then has in common. Main process."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import pytest


class SharedNames:
    def __init__(self, root: Path) -> None:
        self.found: dict[str, str] = {}  # the call, by file and line
        self.temporary_files_by: set[str] = set()  # modules
        self._root = f"{root}{os.sep}"
        self._patch = pytest.MonkeyPatch()
        # Each of tempfile's functions asks for names, however it was imported.
        self._watch(tempfile, "_get_candidate_names")
        self._watch(os, "getpid")

    def _watch(self, module: object, name: str) -> None:
        function: Callable[[], Any] = getattr(module, name)

        def watched() -> Any:
            if self._root:
                self._note(sys._getframe(1))
            return function()

        self._patch.setattr(module, name, watched)

    def _note(self, frame: FrameType) -> None:
        call = "os.getpid()"
        while frame.f_back and frame.f_globals.get("__name__") == "tempfile":
            call, frame = f"tempfile.{frame.f_code.co_qualname.removesuffix('.__init__')}()", frame.f_back
        if call != "os.getpid()":
            self.temporary_files_by.add(str(frame.f_globals.get("__name__")))
        file = frame.f_code.co_filename
        if file.startswith(self._root) and "site-packages" not in file and "gettempdir" not in call:
            self.found[f"{file.removeprefix(self._root)}:{frame.f_lineno}"] = call

    def stop_watching(self) -> None:
        """A module that has imported `getpid` by name keeps ours, which then only passes the call on."""
        self._root = ""
        self._patch.undo()
