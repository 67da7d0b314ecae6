"""Joins JUnit files. Whatever a suite or testcase holds is copied; only the totals are worked out anew."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from defusedxml.ElementTree import fromstring

from outlast._report import shards
from outlast._report.files import write_output, writing
from outlast._system import junit_input
from outlast._system.errors import BadInput
from outlast._system.junit_input import SUITES, amount

DEEPEST = 100  # levels of elements; writing recurses

_TOTALS = ("tests", "failures", "errors", "skipped")
_OWN_HEAD = re.compile(rb'<\?xml .*\n<testsuites tests="\d+" failures="\d+" errors="\d+" skipped="\d+" time=')


@dataclass
class Merged:
    files: int = 0
    totals: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # that a check has found


def merge(output: Path, inputs: Sequence[Path], check: bool = False) -> Merged:
    """Every input is read before anything is written, so `output` may be one of them.

    With `check`, an input that cannot be read is one more shard that did not report, and the rest are merged.
    """
    _spare_other_results(output, inputs)
    merged = Merged()
    problems = merged.problems
    found: list[shards.Found] = []
    pieces = []  # as bytes, so that only one input is a tree at a time
    seconds = 0.0
    for path in _distinct(inputs):
        try:
            root = _read(path)
        except junit_input.Unusable as problem:
            problems.append(f"{path}: {problem}")
            continue
        merged.files += 1
        claims_trouble = any(map(junit_input.claims_trouble, root.iter()))
        totals: Counter[str] = Counter()
        for suite in _suites(root, "".join(filter(str.isprintable, path.stem))):
            found.append(shards.find(path, suite))
            totals += _recount(suite)
            seconds += _seconds(suite)
            suite.tail = "\n"
            # A carriage return written as it is would be read back as a line feed.
            pieces.append(tostring(suite, encoding="utf-8").replace(b"\r", b"&#13;"))
        if claims_trouble and not totals["failures"] + totals["errors"]:
            merged.warnings.append(f"{path}: {junit_input.CLAIM_WITHOUT_RECORD}")
        merged.totals += totals
    if check:
        problems += shards.check(found)
    elif problems:
        raise BadInput("\n".join(problems))
    counts = " ".join(f'{name}="{merged.totals[name]}"' for name in _TOTALS)
    head = f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {counts} time="{seconds:.3f}">\n'
    write_output(output, [head.encode(), *pieces, b"</testsuites>\n"])
    return merged


def _spare_other_results(output: Path, inputs: Sequence[Path]) -> None:
    """`outlast merge shard-*.xml`, with the output forgotten, must not cost the first shard."""
    with writing(output):
        if not output.is_file() or len(_distinct([output, *inputs])) == len(_distinct(inputs)):
            return
        with output.open("rb") as file:
            head = file.read(4096)
    if not _OWN_HEAD.match(head) and b"<testsuite" in head.replace(b"\0", b""):  # UTF-16 too
        raise BadInput(
            f"{output} is named first, so it is the output, but it holds test results that are no merge. "
            "Name an output before it, or remove it to have it replaced."
        )


def _distinct(paths: Iterable[Path]) -> list[Path]:
    """A file that two patterns match must not count twice."""
    found: dict[object, Path] = {}
    for path in paths:
        try:
            status = path.stat()
            found.setdefault((status.st_dev, status.st_ino), path)
        except OSError:
            found.setdefault(path, path)
    return list(found.values())


def _read(path: Path) -> Element:
    with junit_input.reading():
        root: Element = fromstring(path.read_bytes())
    namespace = root.tag[: root.tag.rfind("}") + 1]
    level = [root]
    for _ in range(DEEPEST):
        for element in level:
            element.tag = element.tag.removeprefix(namespace)
        level = [child for element in level for child in element]
    if level:
        raise junit_input.Unusable(f"its elements are nested more than {DEEPEST} deep")
    junit_input.check_root(root.tag)
    return root


def _suites(element: Element, name: str) -> Iterator[Element]:
    """The outermost suites. What stands loose beside them, testcases or properties, gets one of its own."""
    if element.tag == "testsuite":
        yield element
        return
    loose = Element("testsuite", name=element.get("name") or name)
    loose.extend(child for child in element if child.tag not in SUITES)
    if len(loose):
        yield loose
    for child in element:
        if child.tag in SUITES:
            yield from _suites(child, name)


def _recount(element: Element) -> Counter[str]:
    """Corrects the totals of every suite from here down. Earlier attempts (`flakyFailure`) do not count."""
    tags = {child.tag for child in element}
    totals: Counter[str] = Counter()
    for child in element:
        if child.tag == "testcase" or child.tag in SUITES:
            totals.update(_recount(child))
    # Some tools put the error of a suite that could not start in the suite itself.
    totals["failures"] += "failure" in tags
    totals["errors"] += "error" in tags
    if element.tag == "testcase":
        totals["tests"] += 1
        totals["skipped"] += junit_input.is_skipped(element) and tags.isdisjoint(("failure", "error"))
    else:
        element.attrib |= {name: str(totals[name]) for name in _TOTALS}
    return totals


def _seconds(element: Element) -> float:
    return amount(element, "time") or sum(_seconds(child) for child in element)
