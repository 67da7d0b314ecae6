"""Temporary files and folders that a suite makes at import to have them to itself, and that all forks then share."""

import os
import sys
from pathlib import Path
from types import FrameType

from outlast._pytest.common import audit


class TemporaryNames:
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
