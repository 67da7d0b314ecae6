"""When two failures are the same error, and what is true of them all."""

import re
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import NamedTuple

from outlast._system.text import without_colours

_PATHS_AND_IDS = r"(?<![\w.])/[^\s'\"]+|\b0x[0-9a-fA-F]+|\b[0-9a-f]{8}(?:-?[0-9a-f]{4,})*\b"
# What differs between tests that meet the same trouble.
_PARTICULARS = re.compile(rf"({_PATHS_AND_IDS}|\d+(?:\.\d+)?)")
# What differs between runs of one test that meets the same trouble. A status of 404 or an errno does not.
_INCIDENTALS = re.compile(
    rf"{_PATHS_AND_IDS}|\d+\.\d+|\d{{4,}}|\d+(?= ?(?:[mun]?s|sec\w*|[kKMG]i?B|bytes)\b)"
)
_ASSERTION = re.compile(r"assert\b|AssertionError|Failed\b")
_STATEMENT = re.compile(r"^> +(.+)", re.MULTILINE)


class Error(NamedTuple):
    reason: str
    place: str = ""  # the file and line that raised
    traceback: str = ""

    @property
    def cause(self) -> Hashable:
        """A key that is equal for failures of one cause in one run. Assertions may read alike by chance."""
        if _ASSERTION.match(self.reason):
            return self.place or self.reason
        return _PARTICULARS.sub("#", self.reason)

    def repeats(self, earlier: "Error") -> bool:
        """Whether a test has failed as it did in another run, in which its lines may have had other numbers."""
        own, other = (_STATEMENT.findall(without_colours(each.traceback))[-1:] for each in (self, earlier))
        if _ASSERTION.match(self.reason) and own and other and own != other:
            return False
        return _INCIDENTALS.sub("#", self.reason) == _INCIDENTALS.sub("#", earlier.reason)


def in_common(reasons: Sequence[str]) -> str:
    """The words that these messages share, with `…` where they differ."""
    split = [_PARTICULARS.split(reason) for reason in dict.fromkeys(reasons)]
    if len({tuple(parts[::2]) for parts in split}) == 1:
        return "".join(parts[0] if len(set(parts)) == 1 else "…" for parts in zip(*split, strict=True))
    columns = zip(*(reason.split() for reason in reasons), strict=False)
    return " ".join([*(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns)), "…"])
