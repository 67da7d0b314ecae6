"""How long each test took, from an earlier run's JUnit file."""

from collections import defaultdict
from pathlib import Path

import pytest
from defusedxml.ElementTree import iterparse

from outlast._system import junit_input


def read_timings(path: Path) -> dict[tuple[str, str], float]:
    """Seconds, by class name and name."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    tag = ""
    try:
        with junit_input.reading(), path.open("rb") as file:
            for _, element in iterparse(file):
                if (tag := element.tag.rpartition("}")[2]) == "testcase":
                    key = (element.get("classname", ""), element.get("name", ""))
                    # A test that fails and then errs in its teardown has two testcases.
                    seconds[key] = max(seconds[key], junit_input.amount(element, "time"))
                    element.clear()
        junit_input.check_root(tag)  # the root ends last
    except junit_input.Unusable as problem:
        # No falling back to hashes: a shard that split the suite in another way than the rest would lose tests.
        raise pytest.UsageError(f"--outlast-timings: {path}: {problem}") from None
    return seconds
