"""What all readers of other tools' JUnit files share: their numbers, and the words for a file that cannot be used."""

import contextlib
import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError
from xml.parsers.expat import errors as expat_errors

from defusedxml import DefusedXmlException

SUITES = ("testsuites", "testsuite")
CLAIM_WITHOUT_RECORD = "its totals claim failures or errors, but it records none"

_CUT_OFF = (
    expat_errors.XML_ERROR_NO_ELEMENTS,
    expat_errors.XML_ERROR_UNCLOSED_TOKEN,
    expat_errors.XML_ERROR_PARTIAL_CHAR,
    expat_errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
)


class Unusable(Exception):
    """Its message is to follow the file's name and a colon."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Around the opening and parsing of one file. Raises `Unusable`."""
    try:
        yield
    except OSError as error:
        raise Unusable(error.strerror) from None
    except DefusedXmlException:
        raise Unusable("declares XML entities, which are never expanded") from None
    except ParseError as error:
        cut_off = expat_errors.messages.get(error.code) in _CUT_OFF
        raise Unusable(f"is {'empty or cut off' if cut_off else 'not well-formed XML'} ({error})") from None
    except (LookupError, ValueError) as error:
        raise Unusable(f"its encoding cannot be read ({error}); save it as UTF-8") from None


def check_root(tag: str) -> None:
    if tag not in SUITES:
        raise Unusable(f"is not a JUnit file: its root is <{tag:.60}>, not <testsuites> or <testsuite>")


def amount(element: Element, attribute: str) -> float:
    """A time or a count. Zero if it is missing, or is none."""
    text = element.get(attribute, "")
    try:
        number = float(text.replace(",", "" if "." in text else "."))  # Surefire writes 1,234.5, and 0,5
    except ValueError:
        return 0.0
    return number if 0 <= number < math.inf else 0.0


def is_skipped(testcase: Element) -> bool:
    # In Julia, TestReports writes <skip>, and ReTestItems only counts an item's assertions.
    return any(child.tag in ("skipped", "skip") for child in testcase) or (
        0 < amount(testcase, "tests") == amount(testcase, "skipped")
    )


def claims_trouble(element: Element) -> bool:
    return element.tag in SUITES and bool(amount(element, "failures") or amount(element, "errors"))
