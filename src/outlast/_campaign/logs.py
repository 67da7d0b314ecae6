"""An attempt's log: its lines as patterns see them, and cutting it down without changing what they find."""

# ruff: noqa: PTH105, PTH123 (a supervisor does not load pathlib)
import codecs
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

SETUP_SUFFIX = ".setup.log"
CUT = "[outlast: lines are left out here, to keep within max_log]"
OVERLAP = 1 << 16
_CHUNK = 1 << 20
_LONGEST_LINE = 4 << 20
# As ECMA-48 has them: a control sequence, a string such as a link, any other escape, and what `tput sgr0` ends with.
_UNSEEN = re.compile(
    r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|[\]PX^_][^\a\x1b\n]*+(?:\a|\x1b\\)|[ -/]*+[0-~])|\x0f|[^\n\x08]?\x08"
)


class Cap(NamedTuple):
    size: int
    first: Sequence[str] = ()  # patterns whose first matching line must stay
    last: Sequence[str] = ()  # those whose last must
    every: Sequence[str] = ()  # and those whose every one must


def as_shown(text: str) -> str:
    """The text that a terminal shows, without colours, links, other escape sequences and overstruck characters."""
    return _UNSEEN.sub("", text) if "\x1b" in text or "\b" in text or "\x0f" in text else text


def lines(log: str, on_cut: Callable[[], object] | None, *, raw: bool = False) -> Iterator[list[str]]:
    """A log's lines in batches, so that patterns loop over them in C. An endless line comes in overlapping parts.

    They are `as_shown`, unless `raw`. The line that marks a cut is left out, and told to `on_cut`, if that is given.
    """
    with open(log, "rb") as file:
        yield from _split(iter(lambda: file.read(_CHUNK), b""), on_cut, raw=raw)


def cut(
    log: str, size: int, first: Sequence[str] = (), last: Sequence[str] = (), every: Sequence[str] = ()
) -> None:
    """Cut a log down to `size`. Only whole lines go, since part of one might match what the whole does not."""
    with open(log, "rb") as file:
        end = file.seek(0, os.SEEK_END)
        head = _line_start(file, size // 2) or 0
        tail = _line_start(file, end - size // 2)
        if tail is None:  # within an endless line
            tail = end - size // 2 - _LONGEST_LINE
            middle = _read(file, head, tail + OVERLAP)
        else:
            middle = _read(file, head, tail)
        if end <= size or tail <= head:
            return
        cap = Cap(size, first, last, every)
        kept = _deciding(_split(middle, on_cut=lambda: None), cap) if first or last or every else []
        with open(partial := f"{log}-partial", "wb") as short:
            short.writelines(_read(file, 0, head))
            short.writelines(f"{line}\n".encode() for line in ([CUT, *kept, CUT] if kept else [CUT]))
            short.writelines(_read(file, tail, end))
    os.replace(partial, log)


def _deciding(batches: Iterable[list[str]], cap: Cap) -> list[str]:
    unmet, wanted = list(map(re.compile, cap.first)), list(map(re.compile, cap.last))
    always: set[tuple[int, int, str]] = set()
    found: dict[tuple[bool, re.Pattern[str]], tuple[int, int, str]] = {}
    for number, batch in enumerate(batches):
        for pattern in map(re.compile, cap.every):
            always.update((number, index, line) for index, line in enumerate(batch) if pattern.search(line))
        for pattern in list(unmet):
            if (line := next(filter(pattern.search, batch), None)) is not None:
                found[True, pattern] = number, batch.index(line), line
                unmet.remove(pattern)
        for pattern in wanted:
            if (line := next(filter(pattern.search, reversed(batch)), None)) is not None:
                found[False, pattern] = number, len(batch) - 1 - batch[::-1].index(line), line
    return [line for _, _, line in sorted(always.union(found.values()))]


def _line_start(file: BinaryIO, place: int) -> int | None:
    """Where the line that holds this place starts, or None if that line is endless."""
    start = file.seek(max(0, place - _LONGEST_LINE))
    before = file.read(max(0, place - start))
    # A carriage return ends a line too, unless a line feed may follow.
    found = max(before.rfind(b"\n"), before.rfind(b"\r", 0, -1))
    return start + found + 1 if found >= 0 or start == 0 else None


def _read(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    for place in range(start, end, _CHUNK):
        yield os.pread(file.fileno(), min(_CHUNK, end - place), place)


def _split(
    chunks: Iterable[bytes], on_cut: Callable[[], object] | None, raw: bool = False
) -> Iterator[list[str]]:
    decode = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), True).decode
    rest = ""
    for chunk in chunks:
        text = rest + decode(chunk)
        *batch, rest = text.split("\n")
        if len(rest) > _LONGEST_LINE:
            batch.append(rest)
            rest = rest[-OVERLAP:]
        if not raw and as_shown(text) is not text:
            batch = list(map(as_shown, batch))
        if on_cut and CUT in batch:
            on_cut()
            batch = [line for line in batch if line != CUT]
        yield batch
    if rest := rest + decode(b"", final=True):
        yield [(rest if raw else as_shown(rest)).removesuffix("\n")]
