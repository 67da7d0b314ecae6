"""pytest's capture of output and logs: into files that outlive a worker, whatever a test does to its streams."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from _pytest.capture import CaptureIO, EncodedFile

from outlast._pytest.common.output import read_cut
from outlast._system.unpatched import real


def captured(item: pytest.Item, phase: str) -> contextlib.AbstractContextManager[None]:
    manager = item.config.pluginmanager.get_plugin("capturemanager")
    return manager.item_capture(phase, item) if manager else contextlib.nullcontext()


def _captures(config: pytest.Config) -> Iterator[tuple[str, Any]]:
    both = getattr(config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", None)
    for name, attribute in (("stdout", "out"), ("stderr", "err")):
        if capture := getattr(both, attribute, None):
            yield name, capture


def capture_files(config: pytest.Config) -> set[tuple[int, int]]:
    """The device and inode of each file in which pytest captures output. Each worker replaces them with its own."""
    files = (capture.tmpfile for _, capture in _captures(config) if hasattr(capture, "targetfd"))
    return {(status.st_dev, status.st_ino) for status in (real.fstat(file.fileno()) for file in files)}


def restore_stdout(config: pytest.Config, terminal: int) -> None:
    """Send uncaptured output to the descriptor `terminal` from now on."""
    real.dup2(terminal, 1)
    for name, capture in _captures(config):
        if name == "stdout" and hasattr(capture, "targetfd_save"):
            real.dup2(terminal, capture.targetfd_save, inheritable=False)


def keep_in_files(config: pytest.Config, create: Callable[[str], int], limit: int) -> None:
    """Have pytest capture output and logs in files that outlive this process.

    `create` makes a file of this name. Of captured descriptors, at most `limit` bytes are read for a phase.
    """
    for name, capture in _captures(config):
        (_DescriptorCapture if hasattr(capture, "targetfd") else _StreamCapture)(
            name, capture, create(name), limit
        )
    if plugin := config.pluginmanager.get_plugin("logging-plugin"):
        _copy_logs(plugin.report_handler, _Copy(create("log")))


def _is_closed(stream: Any) -> bool:
    try:
        return bool(stream.closed)
    except ValueError:  # its buffer has been detached
        return True


def _fail_for_closing(name: str) -> None:
    pytest.fail(f"sys.{name} was closed or detached, which pytest's capture does not allow", pytrace=False)


class _DescriptorCapture:
    def __init__(self, name: str, capture: Any, file: int, limit: int) -> None:
        self._name, self._capture, self._file, self._limit = name, capture, file, limit
        # Under the old descriptor: restarting the capture would close streams that modules bound at import.
        real.dup2(file, capture.tmpfile.fileno(), inheritable=False)
        capture.snap = self._snap

    def _snap(self) -> str:
        capture = self._capture
        if _is_closed(capture.tmpfile):
            raw = real.FileIO(real.dup(self._file), "r+")
            capture.tmpfile = EncodedFile(
                raw, encoding="utf-8", errors="replace", newline="", write_through=True
            )
            capture.syscapture.tmpfile = capture.tmpfile
            _fail_for_closing(self._name)
        if text := read_cut(self._file, self._limit):
            capture.tmpfile.seek(0)
            capture.tmpfile.truncate()
        return text


class _Copy:
    """A file with what the current phase has written, which pytest keeps only in memory."""

    def __init__(self, file: int) -> None:
        self._file, self._is_empty = file, True

    def write(self, data: bytes) -> None:
        self._is_empty = False
        with contextlib.suppress(OSError):  # a full disk must not fail a test for our copy
            real.write(self._file, data)

    def clear(self) -> None:
        if not self._is_empty:
            self._is_empty = True
            real.ftruncate(self._file, 0)
            real.lseek(self._file, 0, os.SEEK_SET)


class _StreamCapture:
    """Copies to a file what pytest captures in memory under --capture=sys."""

    def __init__(self, name: str, capture: Any, file: int, _: int) -> None:
        self._name, self._capture, self._copy, self._take = name, capture, _Copy(file), capture.snap
        self._copy_writes()
        capture.snap = self._snap

    def _copy_writes(self) -> None:
        buffer = self._capture.tmpfile.buffer
        buffer.write = functools.partial(self._write, buffer.write)

    def _write(self, write: Callable[[bytes], int], data: bytes) -> int:
        self._copy.write(data)
        return write(data)

    def _snap(self) -> str:
        self._copy.clear()
        if _is_closed(self._capture.tmpfile):
            self._capture.tmpfile = CaptureIO()
            self._copy_writes()
            _fail_for_closing(self._name)
        return str(self._take())


def _copy_logs(handler: Any, copy: _Copy) -> None:
    format_record, reset = handler.format, handler.reset

    def format_and_copy(record: logging.LogRecord) -> str:
        text: str = format_record(record)
        copy.write(f"{text}\n".encode(errors="replace"))
        return text

    def reset_both() -> None:
        copy.clear()
        reset()

    handler.format, handler.reset = format_and_copy, reset_both
