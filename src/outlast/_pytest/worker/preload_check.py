"""Whether libraries that were imported before this worker began have seen what they would have seen in it.

They were given the environment that the suite had made in the main process. A conftest file may make another in a
worker, as when it divides OMP_NUM_THREADS by the number of workers.
"""

import mmap
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from outlast._pytest.ipc.claims import digest

# Libraries name it, but only the driver reads it, as it is initialised, and the fork server has seen that it is not.
_READ_LATER = "CUDA_VISIBLE_DEVICES"
_SEPARATORS = re.compile(r"[\s:;,]+")


class Libraries(NamedTuple):
    """What is known of the preloaded libraries."""

    packages: list[str]
    variables_read: Collection[str]  # by their Python code
    shared_objects: Collection[str]

    def variable_missed(self, before: Mapping[str, str], folder: Path) -> str | None:
        """Name a variable that has changed in this worker, and that the libraries may have read.

        What has been searched for in vain is noted in `folder`.
        """
        now = dict(os.environ)
        for name in sorted({name for name, _ in before.items() ^ now.items()} - {_READ_LATER}):
            # A worker begins with the main process's variables, so the suite adds to PATH or XLA_FLAGS twice.
            if _words(before.get(name)) != _words(now.get(name)) and self._may_read(name, folder):
                return name
        return None

    def _may_read(self, variable: str, folder: Path) -> bool:
        # The second is for those that search the environment for their prefix, as Dask does.
        if variable in self.variables_read or variable.partition("_")[0].lower() in self.packages:
            return True
        # Searching PyTorch's files takes longer than all the rest of a worker's start.
        searched = folder / f"unread-{digest(variable)}"
        if not searched.exists():
            if any(_holds(Path(file), os.fsencode(variable) + b"\0") for file in self.shared_objects):
                return True
            searched.touch()
        return False


def _words(value: str | None) -> set[str] | None:
    return None if value is None else set(_SEPARATORS.split(value))


def _holds(path: Path, text: bytes) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return contents.find(text) >= 0
    except OSError:  # it was deleted once loaded, so nobody can tell
        return True
