"""Rewriting the assertions of test files on idle cores, since that is most of a fresh checkout's collection.

The helpers begin at the far end of the suite, and the main process never waits for them.
"""

import contextlib
import functools
import pickle
import sys
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

import psutil
import pytest

from outlast._pytest.common.forking import fork, kill
from outlast._pytest.compat import rewriting
from outlast._pytest.compat.rewriting import Rewriter, Rewritten
from outlast._system import framing
from outlast._system.machine import usable_cpus
from outlast._system.unpatched import real

_MOST_HELPERS = 8  # by then the main process's imports are the limit
_MISSES_TO_START = 2  # one is only the file that was just edited


class _Helper(NamedTuple):
    process: psutil.Process
    file: IO[bytes]
    frames: framing.FrameReader


class RewriteAhead:
    def __init__(self, session: pytest.Session, not_cached: dict[Path, Rewritten]) -> None:
        """`not_cached` gets what workers that collect would otherwise rewrite again."""
        self._session, self._rewriter = session, Rewriter(session.config)
        self._helpers: list[_Helper] = []
        self._ready: dict[Path, Rewritten] = {}
        self._misses, self._pid = 0, real.getpid()
        self._stop_intercepting = self._rewriter.intercept(self._take_ready, not_cached)

    def _take_ready(self) -> dict[Path, Rewritten]:
        self._misses += 1
        if self._misses == _MISSES_TO_START and sys.platform == "linux" and real.getpid() == self._pid:
            count = min(usable_cpus() - 1, _MOST_HELPERS)
            with contextlib.suppress(OSError, psutil.Error):  # collection only takes longer without them
                for number in range(count):
                    file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
                    pid = fork(functools.partial(self._help, file, number, count))
                    self._helpers.append(_Helper(psutil.Process(pid), file, framing.FrameReader()))
        for helper in self._helpers:
            self._ready.update(map(pickle.loads, helper.frames.feed(helper.file.read())))
        return self._ready

    def _help(self, file: IO[bytes], number: int, count: int) -> None:
        sys.settrace(None)
        # Opened again, for an offset of its own.
        with (
            contextlib.suppress(OSError),
            Path(f"/proc/self/fd/{file.fileno()}").open("ab", buffering=0) as output,
        ):
            for path in list(rewriting.likely_test_files(self._session))[::-1][number::count]:
                if rewritten := self._rewriter.rewrite_quietly(path):
                    output.write(framing.frame(pickle.dumps((path, rewritten))))

    def close(self) -> None:
        self._stop_intercepting()
        for helper in self._helpers:
            helper.file.close()
            kill(helper.process)
