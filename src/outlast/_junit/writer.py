"""JUnit XML, in the part of the format that CI servers agree on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from outlast._system.files import write_output
from outlast._system.text import visible, without_colours

_DETAILS = 4_000_000  # characters in all: even escaped they keep a file under GitLab's 30 MB

Tag = Literal["failure", "error", "skipped", "flakyFailure", "rerunFailure"]


class Verdict(NamedTuple):
    tag: Tag
    message: str
    details: str = ""


class Case(NamedTuple):
    classname: str
    name: str
    seconds: float
    verdicts: Sequence[Verdict] = ()


def write_junit(path: Path, name: str, suites: Iterable[tuple[str, Iterable[Case]]]) -> None:
    root = Element("testsuites", name=visible(name))
    room = _DETAILS
    for suite_name, cases in suites:
        suite = SubElement(root, "testsuite", name=visible(suite_name))
        for case in cases:
            names = {"classname": visible(case.classname), "name": visible(case.name)}
            testcase = SubElement(suite, "testcase", names, time=f"{case.seconds:.3f}")
            for verdict in case.verdicts:
                message, details = visible(without_colours(verdict.message)), visible(verdict.details)
                room -= len(details)
                element = SubElement(testcase, verdict.tag, message=message)
                if verdict.tag in ("flakyFailure", "rerunFailure"):
                    element = SubElement(element, "stackTrace")
                # GitLab shows only the text, so the message is there too.
                element.text = f"{message}\n\n{details}" if details and room > 0 else message
        _total(suite)
    _total(root)
    indent(root)
    write_output(path, [tostring(root, encoding="utf-8", xml_declaration=True), b"\n"])


def _total(element: Element) -> None:
    tags = Counter(each.tag for each in element.iter())
    element.attrib |= {
        "tests": str(tags["testcase"]),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": f"{sum(float(child.attrib['time']) for child in element):.3f}",
    }
