"""Users' text, numbers and times, as every kind of report shows them."""

import os
import time

from outlast._system.text import without_colours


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
