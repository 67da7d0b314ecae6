"""Joins JUnit files. Whatever a suite or testcase holds is copied; only the totals are worked out anew."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from outlast._junit import reader
from outlast._junit.reader import SUITES, amount
from outlast._report import shards
from outlast._system.errors import BadInput
from outlast._system.files import write_output, writing

_TOTALS = ("tests", "failures", "errors", "skipped")
_OWN_HEAD = re.compile(rb'<\?xml .*\n<testsuites tests="\d+" failures="\d+" errors="\d+" skipped="\d+" time=')


@dataclass
class Merged:
    files: int = 0
    totals: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # that a check has found


def merge(output: Path, inputs: Sequence[Path], check: bool = False) -> Merged:
    """Merges `inputs` into `output`, which may be one of them: all are read before anything is written.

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
            root, cases, has_unrecorded_failure = reader.read(path, keep_elements=True)
        except reader.Unusable as problem:
            problems.append(f"{path}: {problem}")
            continue
        merged.files += 1
        if has_unrecorded_failure:
            merged.warnings.append(f"{path}: {reader.UNRECORDED_FAILURE}")
            SubElement(root, "error", message=reader.UNRECORDED_FAILURE)
        outcomes = {case.element: case.outcome for case in cases}
        for suite in _suites(root, "".join(filter(str.isprintable, path.stem))):
            found.append(shards.find(path, suite))
            merged.totals += _recount(suite, outcomes)
            seconds += _seconds(suite)
            suite.tail = "\n"
            # A carriage return written as it is would be read back as a line feed.
            pieces.append(tostring(suite, encoding="utf-8").replace(b"\r", b"&#13;"))
    if check:
        problems += shards.check(found)
    elif problems:
        raise BadInput("\n".join(problems))
    counts = " ".join(f'{name}="{merged.totals[name]}"' for name in _TOTALS)
    head = f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {counts} time="{seconds:.3f}">\n'
    write_output(output, [head.encode(), *pieces, b"</testsuites>\n"])
    return merged


def _spare_other_results(output: Path, inputs: Sequence[Path]) -> None:
    """Refuses to overwrite the first shard when `outlast merge shard-*.xml` was typed with no output."""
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
    """The paths, with each file once, even if two patterns match it."""
    found: dict[object, Path] = {}
    for path in paths:
        try:
            status = path.stat()
            found.setdefault((status.st_dev, status.st_ino), path)
        except OSError:
            found.setdefault(path, path)
    return list(found.values())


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


def _recount(element: Element, outcomes: Mapping[Element, str]) -> Counter[str]:
    """Counts the tests from this element down, and corrects the totals of each suite on the way."""
    totals: Counter[str] = Counter()
    for child in element:
        if child.tag == "testcase" or child.tag in SUITES:
            totals.update(_recount(child, outcomes))
    has_error, has_failure = element.find("error") is not None, element.find("failure") is not None
    if element.tag in SUITES:
        # Some tools put the error of a suite that could not start in the suite itself.
        totals.update(failures=int(has_failure), errors=int(has_error))
        element.attrib |= {name: str(totals[name]) for name in _TOTALS}
    elif outcomes[element] == "failed":
        totals.update(tests=1, failures=int(has_failure or not has_error), errors=int(has_error))
    else:
        totals.update(tests=1, skipped=int(outcomes[element] == "skipped"))
    return totals


def _seconds(element: Element) -> float:
    return amount(element, "time") or sum(_seconds(child) for child in element)
