"""How long each test took, from an earlier run's JUnit file."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import ParseError

import pytest
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse


def read_timings(path: Path) -> dict[tuple[str, str], float]:
    """Seconds, by class name and name."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    tag = ""
    try:
        with path.open("rb") as file:
            for _, element in iterparse(file):
                if (tag := element.tag.rpartition("}")[2]) == "testcase":
                    key = (element.get("classname", ""), element.get("name", ""))
                    # A test that fails and then errs in its teardown has two testcases.
                    seconds[key] = max(seconds[key], _seconds(element.get("time", "")))
                    element.clear()
    except OSError as error:
        problem = error.strerror
    except DefusedXmlException:
        problem = "declares XML entities, which are never expanded"
    except (ParseError, LookupError, ValueError) as error:
        problem = f"is cut off, or is not XML ({error})"
    else:
        if tag in ("testsuites", "testsuite"):  # the root ends last
            return seconds
        problem = f"is not a JUnit file: its root is <{tag:.60}>"
    # No falling back to hashes: a shard that split the suite in another way than the rest would lose tests.
    raise pytest.UsageError(f"--outlast-timings: {path}: {problem}")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return 0.0
    return seconds if 0 <= seconds < math.inf else 0.0
