"""A summary for a CI job's page. It stays far below the 1 MiB that GitHub takes."""

import re
from collections.abc import Iterator, Mapping, Sequence

from outlast._campaign.tables import code
from outlast._system.text import visible, without_colours

MOST_ROWS = 30
_LINES = 25


def heading(title: str, counts: Mapping[str, int]) -> Iterator[str]:
    yield f"## {title}\n"
    yield ", ".join(f"{count:,} {state}" for state, count in counts.items() if count) + "\n"


def listing(title: str, rows: Sequence[Sequence[str]], total: int = 0) -> Iterator[str]:
    """A heading and a list, whose fields may hold users' text. `total` counts rows that were cut already."""
    if rows:
        yield f"### {title}\n"
        yield from (f"- {' '.join(code(field) for field in row if field)}" for row in rows[:MOST_ROWS])
        more = max(total, len(rows)) - MOST_ROWS
        yield f"- and {more:,} more\n" if more > 0 else ""


def folded(summary: str, text: str) -> str:
    """The end of a log or a traceback, in a block that the reader can unfold."""
    text = visible("\n".join(without_colours(text).splitlines()[-_LINES:]))[-4000:]
    fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", text))])
    return f"<details><summary>{summary}</summary>\n\n{fence}\n{text}\n{fence}\n\n</details>\n"
