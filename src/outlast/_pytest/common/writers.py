"""Flushing what the suite has written and Python still holds in memory."""

import contextlib
import gc
import io
import logging
import weakref
from collections.abc import Container
from typing import Any

from outlast._pytest.common.descriptors import Descriptor, files_being_written
from outlast._pytest.common.finalizers import Finalizers
from outlast._pytest.common.output import flush_streams

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Writers:
    """The file objects, log handlers and finalisers that may hold what has yet to reach a file."""

    def __init__(self, ignored: Container[tuple[int, int]] = ()) -> None:
        """Find the file objects before the heap is frozen, which hides them.

        The `ignored` files are not the suite's.
        """
        self._ignored = ignored
        self._older = list(map(weakref.ref, self._find()))
        self.finalizers = Finalizers()

    def open_files(self) -> list[Descriptor]:
        return [each for each in files_being_written() if each.identity not in self._ignored]

    def flush(self) -> None:
        """Write out all that is buffered. Each fork would otherwise write it again, and an exit might not at all."""
        handlers = list(vars(logging)["_handlerList"])[::-1]  # one may pass its records to an older one
        for file in [*(each() for each in (*handlers, *self._older)), *self._find()]:
            with contextlib.suppress(Exception):  # it is closed or gone, or its disk is full
                file.flush()  # type: ignore[union-attr]
        flush_streams()

    def _find(self) -> list[Any]:
        if not self.open_files():
            return []
        return [each for each in gc.get_objects() if type(each) in _BUFFERED]
