"""The list of tests whose failures do not fail the run."""

import re
from collections.abc import Callable
from pathlib import Path

import pytest


def read(file: Path) -> Callable[[str], bool]:
    """Returns whether a node id is on it. A line also covers what is below it: a folder, file, class or function."""
    try:
        lines = [line.strip() for line in file.read_text("utf-8-sig").split("\n")]
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise pytest.UsageError(f"--outlast-quarantine: cannot read {file}: {why}") from None
    entries = set()
    for line in lines:
        # A parameter may hold a `#` too, so each reading counts. A wrong one is no test's id.
        ends = [found.start() for found in re.finditer(r"\s+#|$", line[:2000])] + [len(line)]
        entries |= {line[:end].removeprefix("./").removesuffix("/") for end in ends}
    entries.discard("")

    def holds(nodeid: str) -> bool:
        ends = re.finditer(r"/|::|\[|$", nodeid.partition("[")[0])
        return nodeid in entries or any(nodeid[: end.start()] in entries for end in ends)

    return holds
