"""The lines of a log that say why an attempt failed."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from outlast._campaign.logs import as_shown
from outlast._report.text import shortened

_FIRST, _LAST = 6, 2  # telling lines that are kept from either end
_AFTER = 2  # lines that are shown after one that tells, since a panic's reason often follows it
_NEAR_THE_END = 100  # lines with a keyword
_WIDEST = 500  # characters of a line

# Every line that the patterns below match has one of these, which are far quicker to look for.
_KEYWORDS = (
    *(
        "error",
        "fail",
        "panic",
        "fatal",
        "abort",
        "assert",
        "exception",
        "sanitizer",
        "killed",
        "segmentation",
    ),
    *("out of memory", "undefined reference", "terminate called"),
)
_EXCEPTION = r"[\w.$]*(?:Error|Exception)(?::\s|:?$)"
# What compilers, runtimes and sanitizers print.
_DIAGNOSTIC = re.compile(
    rf"""(?:^|[\s\]])(?:[Ff]atal\ error|error(?:\[\w+\]|\ [A-Z]+\d+)?):\s
    | ^(?:E\ +|Caused\ by:\ )?{_EXCEPTION} | ^E\ +assert\b | ^Exception\ in\ thread
    | \bpanicked\ at\b | ^panic:\ | Kernel\ panic
    | (?:ERROR|WARNING):\ \w+Sanitizer | undefined\ reference\ to | ^terminate\ called
    | \bAssertion\b.*\ failed | Segmentation\ fault | Fatal\ Python\ error | A\ fatal\ error\ has\ been
    | ^fatal:\ | \bFATAL\b""",
    re.VERBOSE,
)
# A word alone, and not as part of a flag, a path or a name.
_WORD = r"(?<![\w/.=-])(?<!no )(?<!\b0 )(?:{})(?![\w/=-]|\.\w|:? 0\b)"
_GRAVE = "panic(?:ked)?|fatal|abort(?:ed|ing)?|assertion|exception|segmentation fault|out of memory|killed"
# In the order of how much they say.
_TIERS = (
    _DIAGNOSTIC,
    re.compile(_WORD.format(_GRAVE), re.IGNORECASE),
    re.compile(_WORD.format("error|fail(?:ed|ure)?"), re.IGNORECASE),
)
# A shell's trace, quoted source, a compiler's warning, and the tests that pass in the words of each framework.
_HARMLESS = re.compile(
    r"^\++ |^\s*\d* \| |(?:^|: )(?:warning|note): |\.\.\. (?:ok|ignored)$|\bPASSED\b|^\[ +(?:OK|RUN) +\]"
    r"|^\s*(?:ok |--- PASS|=== RUN|PASS\b)|\. +Passed\b"
)
_FLAG = re.compile(r" -[\w=,+-]{1,80}(?=\s)")
_UNCAUGHT = re.compile(_EXCEPTION)


class Line(NamedTuple):
    number: int  # from 1
    text: str
    tells: bool = True  # or else it only follows one that does


class _Found:
    """The first and the last of the lines that tell, each with those that follow it."""

    def __init__(self, first: int = _FIRST, last: int = _LAST) -> None:
        self._room = first
        self._first: list[list[Line]] = []
        self._last: deque[list[Line]] = deque(maxlen=last)

    def add(self, number: int, text: str, after: Sequence[str]) -> None:
        following = [
            Line(number + offset, shortened(each, _WIDEST), False) for offset, each in enumerate(after, 1)
        ]
        (self._first if not self.has_first else self._last).append([Line(number, text), *following])

    @property
    def has_first(self) -> bool:
        return len(self._first) == self._room

    @property
    def lines(self) -> list[Line]:
        return list({line.number: line for block in (*self._first, *self._last) for line in block}.values())


def matching(
    batches: Iterable[list[str]],
    patterns: Sequence[str],
    *,
    last: bool,
    tells: Callable[[re.Match[str]], bool] | None = None,
) -> list[Line]:
    """The lines that these patterns match: the `last` ones, or else mostly the first. `tells` may leave some out."""
    found = _Found(0, _FIRST + _LAST) if last else _Found()
    compiled = list(map(re.compile, patterns))
    for start, batch in _numbered(batches if patterns else ()):
        for index, line in enumerate(batch):
            shown = as_shown(line)
            if match := next(filter(tells, (it for each in compiled for it in each.finditer(shown))), None):
                text = line if len(line) <= _WIDEST else _around(shown, match.start())
                found.add(start + index, text, batch[index + 1 : index + 1 + _AFTER])
    return found.lines


def troubled(batches: Iterable[list[str]]) -> list[Line]:
    """The diagnostics of compilers, runtimes and sanitizers or, if there are none, lines with words of trouble."""
    found, best = _Found(), len(_TIERS) - 1
    for start, batch in _numbered(batches):
        lowered = _FLAG.sub("", "\n".join(batch).lower())
        if not (keywords := [word for word in _KEYWORDS if word in lowered]):
            continue
        lines = lowered.split("\n")
        indexes = sorted({index for word in keywords for index, line in enumerate(lines) if word in line})
        # Once the first diagnostics are known, only the last are wanted.
        for index in indexes[-_NEAR_THE_END:] if best == 0 and found.has_first else indexes:
            tier, text = min(
                ((_tier(each), each) for each in _pieces(batch[index], keywords)), key=lambda each: each[0]
            )
            if tier < best:
                found, best = _Found(), tier
            if tier == best:
                found.add(start + index, text, batch[index + 1 : index + 1 + _AFTER])
    return found.lines


def gist(lines: Sequence[Line]) -> list[Line]:
    """The first line that tells, with those after it. Of Python's exceptions it is the last, which nothing caught."""
    telling = [index for index, line in enumerate(lines) if line.tells]
    if not telling:
        return []
    uncaught = all(_UNCAUGHT.match(as_shown(lines[index].text)) for index in telling)
    start = telling[-1] if uncaught else telling[0]
    return list(lines[start : start + 1 + _AFTER])


def _tier(text: str) -> int:
    shown = as_shown(text).rstrip()
    if not _HARMLESS.search(shown):
        for tier, pattern in enumerate(_TIERS):
            if pattern.search(shown):
                return tier
    return len(_TIERS)


def _pieces(line: str, keywords: Sequence[str]) -> list[str]:
    """The line or, of a long one, what is around the first and the last of each keyword."""
    if len(line) <= _WIDEST:
        return [line]
    lowered = line.lower()
    places = {place for word in keywords for place in (lowered.find(word), lowered.rfind(word))}
    return [_around(line, place) for place in sorted(places - {-1})]


def _around(line: str, place: int) -> str:
    start = 0 if place < _WIDEST * 3 // 4 else place - _WIDEST // 5
    return shortened(("…" if start else "") + line[start : start + _WIDEST + 1], _WIDEST)


def _numbered(batches: Iterable[list[str]]) -> Iterator[tuple[int, list[str]]]:
    start = 1
    for batch in batches:
        yield start, batch
        start += len(batch)
