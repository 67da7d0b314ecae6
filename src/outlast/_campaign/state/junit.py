"""Reading the JUnit files that a run has left. The runner has a supervisor do it."""

# ruff: noqa: PTH113, PTH118, PTH207 (a supervisor does not load pathlib)

import glob
import os
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from defusedxml.ElementTree import iterparse

from outlast._system import junit_input
from outlast._system.junit_input import SUITES, amount

Case = tuple[str, str, str, float, str]  # as `TestCase` has them

_TROUBLE = ("failure", "error")
_LONGEST = 1000  # characters of a name or a message


def read(folder: str, globs: Sequence[str]) -> tuple[str | None, list[Case]]:
    """Returns what is wrong with the files, if anything, and the tests of those that could be read."""
    problems: list[str] = []
    cases: list[Case] = []
    names: dict[str, None] = {}
    for pattern in globs:
        matches = glob.glob(pattern, root_dir=folder, recursive=True)
        if not (files := sorted(name for name in matches if os.path.isfile(os.path.join(folder, name)))):
            problems.append(f"no file in $OUTLAST_OUTPUT matches '{pattern}'")
        names |= dict.fromkeys(files)
    for name in names:
        try:
            with junit_input.reading():
                cases += _cases(os.path.join(folder, name))
        except junit_input.Unusable as problem:
            problems.append(f"{name}: {problem}")
    if not cases:
        problems.append("its JUnit files hold no test")
    return next(iter(problems), None), cases


def _cases(path: str) -> list[Case]:
    """Elements are dropped as they come, since tests' output can make a file huge."""
    cases: list[Case] = []
    just_failed = None  # the last case's item, if it has one and failed
    above: list[Element] = []
    claims_trouble = has_trouble = False
    for event, element in iterparse(path, events=("start", "end")):
        element.tag = tag = element.tag.rpartition("}")[2]
        if event == "start":
            if not above:
                junit_input.check_root(tag)
            above.append(element)
            continue
        above.pop()
        if tag == "testcase":
            case = _case(element, above[-1].get("name", ""))
        elif tag in _TROUBLE and above[-1].tag in SUITES:  # outside any test
            case = ("", above[-1].get("name", "")[:_LONGEST] or "the suite", "failed", 0.0, _message(element))
        else:
            claims_trouble |= junit_input.claims_trouble(element)
            if tag.startswith("system-"):
                element.clear()
            continue
        has_trouble |= case[2] == "failed"
        item = _item(element)
        if item and item == just_failed and case[2] != "skipped":
            cases.pop()
        just_failed = item if case[2] == "failed" else None
        element.clear()
        cases.append(case)
    if claims_trouble and not has_trouble:
        raise junit_input.Unusable(junit_input.CLAIM_WITHOUT_RECORD)
    return cases


def _item(element: Element) -> str | None:
    """ReTestItems writes a testcase for each try, under one id. Elsewhere, equal names may be different tests."""
    named = element.find("properties/property[@name='dd_tags[test.id]']")
    return None if named is None else named.get("value")


def _case(element: Element, suite: str) -> Case:
    trouble = next((child for child in element if child.tag in _TROUBLE), None)
    skip, status = element.find("skipped"), element.get("status")
    if trouble is not None or status in ("fail", "failed"):
        outcome, message = "failed", "" if trouble is None else _message(trouble)
    elif skip is not None:
        # CTest also writes <skipped> for a test that it could not start, and counts as failed.
        unable = (
            status == "notrun" and element.get("result") is None and not _message(skip).startswith("SKIP_")
        )
        outcome, message = "failed" if unable else "skipped", _message(skip)
    else:
        skipped = status in ("notrun", "disabled") or junit_input.is_skipped(element)
        outcome, message = "skipped" if skipped else "passed", ""
    names = (element.get("classname") or suite)[:_LONGEST], element.get("name", "")[:_LONGEST]
    return *names, outcome, amount(element, "time"), message


def _message(element: Element) -> str:
    return (element.get("message") or element.text or "").strip()[:_LONGEST]
