"""Joins JUnit files. Whatever a suite or testcase holds is copied; only the totals are worked out anew."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, tostring
from xml.parsers.expat import errors as expat_errors

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from outlast._report import shards
from outlast._report.files import write_output, writing
from outlast._system.errors import BadInput

DEEPEST = 100  # levels of elements; writing recurses

_TOTALS = ("tests", "failures", "errors", "skipped")
_SUITES = ("testsuites", "testsuite")
_OWN_HEAD = re.compile(rb'<\?xml .*\n<testsuites tests="\d+" failures="\d+" errors="\d+" skipped="\d+" time=')
_CUT_OFF = (
    expat_errors.XML_ERROR_NO_ELEMENTS,
    expat_errors.XML_ERROR_UNCLOSED_TOKEN,
    expat_errors.XML_ERROR_PARTIAL_CHAR,
    expat_errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
)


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
        except BadInput as problem:
            problems.append(str(problem))
            continue
        merged.files += 1
        claims = (suite for suite in root.iter() if suite.tag in _SUITES)
        claims_trouble = any(_amount(suite, "failures") or _amount(suite, "errors") for suite in claims)
        totals: Counter[str] = Counter()
        for suite in _suites(root, "".join(filter(str.isprintable, path.stem))):
            found.append(shards.find(path, suite))
            totals += _recount(suite)
            seconds += _seconds(suite)
            suite.tail = "\n"
            # A carriage return written as it is would be read back as a line feed.
            pieces.append(tostring(suite, encoding="utf-8").replace(b"\r", b"&#13;"))
        if claims_trouble and not totals["failures"] + totals["errors"]:
            merged.warnings.append(f"{path}: its totals claim failures or errors, but it records none")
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
    try:
        root: Element = fromstring(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except DefusedXmlException:
        raise BadInput(f"{path}: declares XML entities, which are never expanded") from None
    except ParseError as error:
        cut_off = expat_errors.messages.get(error.code) in _CUT_OFF
        fault = "is empty or cut off" if cut_off else "is not well-formed XML"
        raise BadInput(f"{path}: {fault} ({error})") from None
    except (LookupError, ValueError) as error:
        raise BadInput(f"{path}: its encoding cannot be read ({error}); save it as UTF-8") from None

    namespace = root.tag[: root.tag.rfind("}") + 1]
    level = [root]
    for _ in range(DEEPEST):
        for element in level:
            element.tag = element.tag.removeprefix(namespace)
        level = [child for element in level for child in element]
    if level:
        raise BadInput(f"{path}: its elements are nested more than {DEEPEST} deep")
    if root.tag not in _SUITES:
        raise BadInput(
            f"{path}: is not a JUnit file: its root is <{root.tag:.60}>, not <testsuites> or <testsuite>"
        )
    return root


def _suites(element: Element, name: str) -> Iterator[Element]:
    """The outermost suites. What stands loose beside them, testcases or properties, gets one of its own."""
    if element.tag == "testsuite":
        yield element
        return
    loose = Element("testsuite", name=element.get("name") or name)
    loose.extend(child for child in element if child.tag not in _SUITES)
    if len(loose):
        yield loose
    for child in element:
        if child.tag in _SUITES:
            yield from _suites(child, name)


def _recount(element: Element) -> Counter[str]:
    """Corrects the totals of every suite from here down. Earlier attempts (`flakyFailure`) do not count."""
    tags = {child.tag for child in element}
    totals: Counter[str] = Counter()
    for child in element:
        if child.tag == "testcase" or child.tag in _SUITES:
            totals.update(_recount(child))
    # Some tools put the error of a suite that could not start in the suite itself.
    totals["failures"] += "failure" in tags
    totals["errors"] += "error" in tags
    if element.tag == "testcase":
        totals["tests"] += 1
        totals["skipped"] += "skipped" in tags and tags.isdisjoint(("failure", "error"))
    else:
        element.attrib |= {name: str(totals[name]) for name in _TOTALS}
    return totals


def _seconds(element: Element) -> float:
    return _amount(element, "time") or sum(_seconds(child) for child in element)


def _amount(element: Element, attribute: str) -> float:
    try:
        amount = float(element.get(attribute, 0))
    except ValueError:
        return 0
    return amount if 0 <= amount < math.inf else 0
