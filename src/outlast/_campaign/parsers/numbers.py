"""Numbers as programs print them."""

import math
import re

_PLAIN = re.compile(r"-?[0-9]{1,300}(\.[0-9]+)?")


def parse_number(text: str, decimal_mark: str | None) -> float:
    """A number as programs print it. A `ValueError` says why it is none, or how to settle which it is."""
    if decimal_mark != "," and _PLAIN.fullmatch(text):  # a log may have millions
        return float(text)
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    with_point, with_comma = _with_mark(text, "."), _with_mark(text, ",")
    if decimal_mark is None and "," in text and with_comma is not None:
        if with_point is None:
            raise ValueError('which seems to have a decimal comma; if so, give the metric decimal = ","')
        either = f"{with_point:.15g} or {with_comma:.15g}"
        raise ValueError(f'which may be {either}; give the metric decimal = "." or ","')
    value = with_comma if decimal_mark == "," else with_point
    if value is None or not math.isfinite(value):
        raise ValueError("not a finite number")
    return value


def _with_mark(text: str, mark: str) -> float | None:
    """The number if `mark` is its decimal mark. The other one, a space, `'` or `_` may then part its thousands."""
    other = "," if mark == "." else "."
    whole = rf"\d*|[1-9]\d{{0,2}}(?P<gap>[{other}'_\s\u2019])\d{{3}}(?:(?P=gap)\d{{3}})*"
    # Fortran writes D or Q for the exponent, and no letter at all before one of three digits.
    exponent = r"[edq](?P<power>[+-]?\d+)|(?<=\d{4})(?P<bare>[+-][1-3]\d\d)"
    found = re.fullmatch(rf"([+-]?)({whole})(?:[{mark}](?P<part>\d*))?(?:{exponent})?", text, re.IGNORECASE)
    if not found or not (found[2] or found["part"]) or (found["bare"] and not found["part"]):
        return None
    digits = re.sub(r"\D", "", found[2])
    return float(f"{found[1]}0{digits}.{found['part'] or 0}e{found['power'] or found['bare'] or 0}")
