"""A rehearsal of the main process's own end, in a fork of it, while the first tests run.

It shows what the main process will do, which steps ask whether they are in a worker, and which use the network.
A worker must know those before it begins a step.
"""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import signal
from collections.abc import Collection
from pathlib import Path

import pytest

from outlast._pytest.common.descriptors import open_descriptors, shared_mappings
from outlast._pytest.common.writers import Writers
from outlast._pytest.compat import interpreter, xdist
from outlast._pytest.compat.closing import ClosingCode
from outlast._pytest.compat.worker_checks import VariableReads, WorkerChecks
from outlast._pytest.ending.effects import Effects
from outlast._pytest.ending.journal import Asked, Ending, Journal, read_ending
from outlast._pytest.ending.rehearsal import EXIT_HANDLERS, Rehearsal
from outlast._pytest.ending.shadow import Shadow
from outlast._pytest.ending.stand_ins import CannotGoOn
from outlast._system import processes
from outlast._system.processes import STOP_SIGNALS
from outlast._system.unpatched import real

_PATIENCE = 10.0  # seconds from its start
_MAP_FIXED = 0x10
_NO_THREADS = "it waits for a thread or process that a fork does not have"


def claim(scratch: Path, aware_files: Collection[str]) -> int:
    """Make workers wait for the probe, until the returned descriptor is closed in every process.

    `aware_files` hold code that has asked, during start-up, whether it is in a worker.
    """
    (scratch / "aware").write_bytes(b"\0".join(map(os.fsencode, aware_files)))
    lock = real.open(scratch / "probing", os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # a file system without locks
        fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def rehearse(
    session: pytest.Session, code: ClosingCode, writers: Writers, scratch: Path, lock: int, finalises: bool
) -> None:
    """Be the probe, in a fork. A hook may act only after a failure, so the end of a failed run is rehearsed too."""
    _part_from_the_main_process(lock)
    code.forget_known_exit_handlers()
    effects = Effects(writers, shared=())
    exit_with_us = processes.exit_with_us()
    failing = real.fork() if code.has_steps else None
    if failing == 0:
        exit_with_us()
    journal = Journal(scratch / ("probe-failed" if failing == 0 else "probe"))
    effects.install(journal, Shadow(journal, float("inf"), None))
    rehearsal = Rehearsal(session, effects, journal, int(failing == 0), output=str)
    rehearsal.go_offline()
    if failing == 0:
        rehearsal.hear_of(reports := _a_pass_and_a_failure(session.items[0]))
        rehearsal.count(reports)

    def note_question(*_: object) -> None:
        with effects.stand_ins.set_aside():
            journal.add(Asked(rehearsal.step))

    WorkerChecks(session.config, note_question)
    VariableReads(frozenset({xdist.WORKER}), note_question)
    for step in itertools.chain(code.hook_steps(session), code.cleanup_steps()):
        rehearsal.run(step, may_be_stuck=_NO_THREADS)
    effects.files.shadow.at_exit = True
    rehearsal.begin(EXIT_HANDLERS, may_be_stuck=_NO_THREADS)
    with contextlib.suppress(CannotGoOn):
        interpreter.run_exit_handlers()
    if finalises:
        writers.finalizers.call()
    rehearsal.end()
    if failing:
        real.waitpid(failing, 0)


def _part_from_the_main_process(lock: int) -> None:
    """Replace this fork's descriptors and shared memory, so that nothing a step writes reaches another process."""
    os.setsid()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    nowhere = real.open(os.devnull, os.O_RDWR)
    for descriptor in open_descriptors():
        if descriptor.number != lock and not (descriptor.is_file and descriptor.access == os.O_RDONLY):
            real.dup2(nowhere, descriptor.number)
    size, flags = ctypes.c_size_t, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for start, end, _ in shared_mappings():
        ctypes.CDLL(None).mmap(
            size(start), size(end - start), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, size(0)
        )


def _a_pass_and_a_failure(item: pytest.Item) -> list[pytest.TestReport]:
    def report(when: str, outcome: str) -> pytest.TestReport:
        cause = "failed" if outcome == "failed" else None
        return pytest.TestReport(item.nodeid, item.location, {}, outcome, cause, when)  # type: ignore[arg-type]

    return [
        report(when, outcome if when == "call" else "passed")
        for outcome in ("passed", "failed")
        for when in ("setup", "call", "teardown")
    ]


class Findings:
    """What the probe has found. Reading them waits for it."""

    def __init__(self, scratch: Path) -> None:
        self.aware_files: set[str] = set()
        with contextlib.suppress(FileNotFoundError):  # there was nothing to probe
            _wait_for(scratch / "probing")
            self.aware_files = set(map(os.fsdecode, (scratch / "aware").read_bytes().split(b"\0")))
        self.main: Ending = read_ending(scratch / "probe")  # its files are those of a run with no test
        failed = read_ending(scratch / "probe-failed")
        self.main.effects += failed.effects
        self.main.asked |= failed.asked
        self.main.connected |= failed.connected


def _wait_for(lock: Path) -> None:
    with lock.open("rb") as file:
        seconds = _PATIENCE - (real.time() - real.fstat(file.fileno()).st_mtime)
        give_up = real.monotonic() + min(seconds, _PATIENCE)
        while real.monotonic() < give_up:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            real.sleep(0.002)
