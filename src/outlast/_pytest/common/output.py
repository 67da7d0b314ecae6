"""Output: flushing it, and keeping the start and the end of too much."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from outlast._system import processes
from outlast._system.text import printable
from outlast._system.unpatched import real

_MARK = "\n[... outlast cut output here: see --outlast-max-output ...]\n"
_fflush = ctypes.CDLL(None).fflush

Sections = list[tuple[str, str]]


def read_cut(file: int, limit: int) -> str:
    """The file's text, without ever holding more than `limit` bytes of it."""
    size = real.lseek(file, 0, os.SEEK_END)
    if size <= limit:
        return real.pread(file, size, 0).decode(errors="replace") if size else ""
    half = limit // 2
    return (real.pread(file, half, 0) + _MARK.encode() + real.pread(file, half, size - half)).decode(
        errors="replace"
    )


def read_path_cut(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            return read_cut(file.fileno(), limit)
    except FileNotFoundError:
        return ""


def cut_sections(sections: Sections, limit: int) -> Sections:
    """Cut captured output to `limit` in all. Short sections stay whole, and the long ones share the rest."""
    sizes = sorted(len(text) for _, text in sections)
    if sum(sizes) <= limit:
        return sections
    for done, size in enumerate(sizes):
        share = limit // (len(sizes) - done)
        if size > share:
            break
        limit -= size
    return [(title, cut_text(text, share)) for title, text in sections]


def cut_text(text: str, limit: int, mark: str = _MARK) -> str:
    return text if len(text) <= limit else text[: limit // 2] + mark + text[len(text) - limit // 2 :]


def flush_streams() -> None:
    """Flush Python's and C's standard streams. A fork would write their buffers twice, and `os._exit` not at all."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    _fflush(None)


@contextlib.contextmanager
def redirected(file: int, stream: int = 1) -> Iterator[None]:
    flush_streams()
    saved = real.dup(stream)
    real.dup2(file, stream)
    try:
        yield
    finally:
        flush_streams()
        real.dup2(saved, stream)
        real.close(saved)


@contextlib.contextmanager
def output_discarded() -> Iterator[None]:
    with (
        Path(os.devnull).open("wb") as nowhere,
        redirected(nowhere.fileno()),
        redirected(nowhere.fileno(), 2),
    ):
        yield


def say(text: str, stream: int = 2) -> None:
    """Print a notice from a process that has no terminal reporter, and may be in the background."""
    with contextlib.suppress(OSError), processes.blocking([signal.SIGTTOU]):
        real.write(stream, f"\noutlast: {printable(text, several_lines=True)}\n".encode())
