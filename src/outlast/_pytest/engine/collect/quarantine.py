"""The list of tests whose failures do not fail the run."""

import re
from collections.abc import Callable
from pathlib import Path

import pytest

_LONGEST = 10_000_000  # characters
_MOST_READINGS = 10  # of one line


def read(file: Path) -> Callable[[str], bool]:
    """Returns whether a node id is on it. A line also covers what is below it: a folder, file, class or function."""
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_LONGEST + 1)
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise pytest.UsageError(f"--outlast-quarantine: cannot read {file}: {why}") from None
    if len(text) > _LONGEST:
        raise pytest.UsageError(f"--outlast-quarantine: {file} is over 10 MB; list folders or files instead")
    entries = set()
    for line in map(str.strip, text.split("\n")):
        # A parameter may hold a `#` too, so each reading counts. A wrong one is no test's id.
        ends = [found.start() for found in re.finditer(r"(?<!\s)\s+#", line[:2000])][:_MOST_READINGS]
        entries |= {line[:end].removeprefix("./").removesuffix("/") for end in (*ends, len(line))}
    entries.discard("")

    def holds(nodeid: str) -> bool:
        ends = re.finditer(r"/|::|\[|$", nodeid.partition("[")[0])
        return nodeid in entries or any(nodeid[: end.start()] in entries for end in ends)

    return holds
