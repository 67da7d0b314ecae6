"""Users' text, numbers and times, as every kind of report shows them."""

import os
import re
import time

# What XML forbids, what a page would swallow, and what would turn the text after it round.
_UNFIT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PLAIN = bytes(code for code in range(128) if not _UNFIT.match(chr(code)))
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def visible(text: str, keep: str = "") -> str:
    """The text with its control characters, other than line feeds and tabs, spelled out as Python does."""
    # Taking the plain characters out first is far quicker than the pattern, which counts for a long log.
    rest = text.encode(errors="surrogatepass").translate(None, _PLAIN).decode(errors="surrogatepass")
    if not _UNFIT.search(rest):
        return text
    return _UNFIT.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def without_colours(text: str) -> str:
    return _TERMINAL_CODES.sub("", text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def moment(seconds: float) -> str:
    """A date and time in UTC, since a report is read far from where it was written."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))


def end_of_log(path: str, lines: int, colours: bool = False) -> str | None:
    """The last lines of a log, without reading the rest. None if it cannot be read."""
    most = 160 * lines
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a `Path` would double the cost)
            start = max(0, os.fstat(file.fileno()).st_size - most)
            data = os.pread(file.fileno(), most, start)
    except OSError:
        return None
    text = data.decode(errors="replace")
    found = (text if colours else without_colours(text)).rstrip().splitlines()
    end = "\n".join(found[-lines:])
    return f"…{end}" if start > 0 or len(found) > lines else end
