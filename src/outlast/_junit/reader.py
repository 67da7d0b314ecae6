"""Reads a JUnit file as the tool that wrote it means it."""

# ruff: noqa: PTH113, PTH118, PTH207 (this runs in a command supervisor too, which does not load pathlib)

import glob
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, ParseError
from xml.parsers.expat import errors as expat

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

SUITES = ("testsuites", "testsuite")
DEEPEST = 100  # levels of elements, since writing them recurses
UNRECORDED_FAILURE = "its totals claim failures or errors, but it records none"

_FAILURES = ("failure", "error")
_LONGEST = 1000  # characters that a campaign keeps of a name or a message
_CUT_OFF = (
    expat.XML_ERROR_NO_ELEMENTS,
    expat.XML_ERROR_UNCLOSED_TOKEN,
    expat.XML_ERROR_PARTIAL_CHAR,
    expat.XML_ERROR_UNCLOSED_CDATA_SECTION,
)

# "retried" is a failure that a later testcase of the same test replaces.
Outcome = Literal["passed", "failed", "skipped", "retried"]


class Unusable(Exception):
    """The file cannot be read. The message is to follow its name and a colon."""


@dataclass(slots=True)
class Case:
    """A testcase, or a failure that stands in a suite outside any test."""

    element: Element
    suite: str
    classname: str
    name: str
    outcome: Outcome
    seconds: float
    message: str


class JUnitFile(NamedTuple):
    root: Element
    cases: list[Case]
    has_unrecorded_failure: bool


def read(path: str | os.PathLike[str], *, keep_elements: bool = False, succeeded: bool = False) -> JUnitFile:
    """Read a file, or raise `Unusable`. `succeeded` says that the command which wrote it is known to have exited 0.

    Tests' output can make a file huge, so elements are emptied unless they are to be kept.
    """
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return _parse(iterparse(file, events=("start", "end")), keep_elements, succeeded)
    except OSError as error:
        raise Unusable(error.strerror) from None
    except DefusedXmlException:
        raise Unusable("declares XML entities, which are never expanded") from None
    except ParseError as error:
        cut_off = expat.messages.get(error.code) in _CUT_OFF
        raise Unusable(f"is {'empty or cut off' if cut_off else 'not well-formed XML'} ({error})") from None
    except (LookupError, ValueError) as error:
        raise Unusable(f"its encoding cannot be read ({error}); save it as UTF-8") from None


def read_results(
    folder: str, globs: Sequence[str], succeeded: bool = False
) -> tuple[str | None, list[tuple[str, str, str, float, str]]]:
    """Reads the files that a campaign's run has left. Returns the first problem, and the fields of each `TestCase`."""
    problems: list[str] = []
    names: dict[str, None] = {}
    for pattern in globs:
        matches = glob.glob(pattern, root_dir=folder, recursive=True)
        if not (files := sorted(name for name in matches if os.path.isfile(os.path.join(folder, name)))):
            problems.append(f"no file in $OUTLAST_OUTPUT matches '{pattern}'")
        names |= dict.fromkeys(files)
    tests: list[tuple[str, str, str, float, str]] = []
    for name in names:
        try:
            found = read(os.path.join(folder, name), succeeded=succeeded)
        except Unusable as problem:
            problems.append(f"{name}: {problem}")
            continue
        if found.has_unrecorded_failure:
            problems.append(f"{name}: {UNRECORDED_FAILURE}")
        for case in found.cases:
            if case.outcome != "retried":
                classname, title = (case.classname or case.suite)[:_LONGEST], case.name[:_LONGEST]
                tests.append((classname, title, case.outcome, case.seconds, case.message))
    if not tests:
        problems.append("its JUnit files hold no test")
    return next(iter(problems), None), tests


def amount(element: Element, attribute: str) -> float:
    """A time or a count in an attribute, or zero if it is missing or is no number."""
    text = element.get(attribute, "")
    try:
        number = float(text.replace(",", "" if "." in text else "."))  # Surefire writes 1,234.5, and 0,5
    except ValueError:
        return 0.0
    return number if 0 <= number < math.inf else 0.0


def _parse(events: Iterable[tuple[str, Element]], keep_elements: bool, succeeded: bool) -> JUnitFile:
    cases: list[Case] = []
    by_suite: dict[Element, list[Case]] = defaultdict(list)
    above: list[Element] = []
    namespace = ""
    last_item = None
    claims_failure = records_failure = False
    for event, element in events:
        if event == "start":
            if not above:
                namespace = element.tag[: element.tag.rfind("}") + 1]
            element.tag = tag = element.tag.removeprefix(namespace)
            if not above and tag not in SUITES:
                raise Unusable(
                    f"is not a JUnit file: its root is <{tag:.60}>, not <testsuites> or <testsuite>"
                )
            if len(above) == DEEPEST:
                raise Unusable(f"its elements are nested more than {DEEPEST} deep")
            above.append(element)
            continue
        above.pop()
        tag = element.tag
        # Surefire's totals count a test that passed on a rerun, though it then has only <flakyFailure>.
        records_failure |= tag in (*_FAILURES, "flakyFailure", "flakyError")
        if tag in SUITES:
            claims_failure |= bool(amount(element, "failures") or amount(element, "errors"))
            _mark_retries(element, by_suite.pop(element, []), succeeded)
        elif tag in _FAILURES and above[-1].tag in SUITES:
            name = above[-1].get("name") or "the suite"
            cases.append(
                Case(element, "", "", name, outcome="failed", seconds=0.0, message=_message(element))
            )
            last_item = None
        elif tag == "testcase":
            case = _case(element, above[-1].get("name", ""))
            records_failure |= case.outcome == "failed"
            # Julia's ReTestItems writes a testcase for each try, one after the other and under one id.
            item = element.find("properties/property[@name='dd_tags[test.id]']")
            item_id = None if item is None else item.get("value")
            is_retry = item_id and item_id == last_item
            if is_retry and cases[-1].outcome == "failed" and case.outcome != "skipped":
                cases[-1].outcome = "retried"
            last_item = item_id
            cases.append(case)
            by_suite[above[-1]].append(case)
        if not keep_elements and tag in ("testcase", "system-out", "system-err"):
            element.clear()
    return JUnitFile(element, cases, claims_failure and not records_failure)


def _case(element: Element, suite: str) -> Case:
    outcome, message = _outcome(element)
    return Case(
        element,
        suite,
        classname=element.get("classname", ""),
        name=element.get("name", ""),
        outcome=outcome,
        seconds=amount(element, "time"),
        message=message,
    )


def _outcome(testcase: Element) -> tuple[Outcome, str]:
    failure = next((child for child in testcase if child.tag in _FAILURES), None)
    skip = next((child for child in testcase if child.tag in ("skipped", "skip")), None)
    status, why_skipped = testcase.get("status"), "" if skip is None else _message(skip)
    if why_skipped == "TEST_CASE tagged with !mayfail":  # Catch2 also writes the failure that it has excused
        return "skipped", why_skipped
    if failure is not None or status in ("fail", "failed"):
        return "failed", "" if failure is None else _message(failure)
    if skip is not None:
        # CTest writes <skipped> for a test that it could not start too, and counts that one as failed.
        could_not_start = (
            status == "notrun" and "result" not in testcase.attrib and not why_skipped.startswith("SKIP_")
        )
        return "failed" if could_not_start else "skipped", why_skipped
    # ReTestItems only counts an item's assertions.
    if status in ("notrun", "disabled") or 0 < amount(testcase, "tests") == amount(testcase, "skipped"):
        return "skipped", ""
    return "passed", ""


def _mark_retries(suite: Element, cases: list[Case], succeeded: bool) -> None:
    """Finds the failures that gotestsum or Gradle retried with success: both write each try as a testcase.

    In any other file, and wherever there is doubt, testcases of one name are taken for different tests.
    """
    properties = suite.find("properties")
    if properties is None or not any(case.outcome == "failed" for case in cases):
        return
    if properties.find("property[@name='go.version']") is not None:
        has_retries = _is_go_retry(cases, succeeded)
    else:
        is_gradles = len(properties) == 0 and {"hostname", "timestamp"} <= suite.attrib.keys()
        has_retries = is_gradles and _is_gradle_retry(cases)
    passes = {(case.classname, case.name) for case in cases if case.outcome == "passed"}
    for case in cases:
        if has_retries and case.outcome == "failed" and (case.classname, case.name) in passes:
            case.outcome = "retried"


def _is_go_retry(cases: list[Case], succeeded: bool) -> bool:
    """Whether a package's repeated names are retries. `-count` writes the same, but for every test and with exit 1."""
    failed = {case.name.partition("/")[0] for case in cases if case.outcome == "failed"}
    # A retry repeats a subtest's parents and siblings too.
    others = Counter(case.name for case in cases if "/" not in case.name and case.name not in failed)
    return max(others.values()) == 1 if others else succeeded


def _is_gradle_retry(cases: list[Case]) -> bool:
    """Whether a class's repeated names are retries, which come after all first tries."""
    last: dict[tuple[str, str], Outcome] = {}
    retrying = False
    for case in cases:
        before = last.get((case.classname, case.name))
        retrying |= before is not None
        # JUnit 5 calls a parametrized test "[1] value" in any method.
        if retrying and (before != "failed" or case.name.startswith("[")):
            return False
        last[case.classname, case.name] = case.outcome
    return True


def _message(element: Element) -> str:
    return (element.get("message") or element.text or "").strip()[:_LONGEST]
