"""The part that the workers' parent plays in the session's end, before the first test and after the last."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

import psutil
import pytest

from outlast._pytest.common.descriptors import Descriptor, append_from_now_on
from outlast._pytest.common.forking import fork, kill
from outlast._pytest.common.writers import Writers
from outlast._pytest.compat.capture import capture_files
from outlast._pytest.ending import probe
from outlast._pytest.engine.events import Events
from outlast._pytest.engine.schedule.executor import Stop
from outlast._pytest.engine.stopping import StopReasons
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.engine.workers.endings import Endings
from outlast._pytest.engine.workers.launcher import Launcher
from outlast._pytest.engine.workers.pool import WorkerPool
from outlast._pytest.engine.workers.shares import Shares
from outlast._pytest.ipc.claims import START_UP, Claim, Claims
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch


@contextlib.contextmanager
def probing(suite: CollectedSuite, scratch: Scratch, writers: Writers, forks: bool) -> Iterator[None]:
    """Fork the probe, if the suite has any closing code, and end it afterwards. `forks` is of the workers."""
    collection = suite.collection
    code = collection.closing_code
    # A forked control shows what this process's finalisers will do, and any other has objects of its own.
    # But in a fork, a finaliser's native code would really close what is shared, and SQLite then drops its log.
    shared = collection.open_files.anything_shared(capture_files(suite.session.config))
    finalises = not (forks or shared) and writers.finalizers.has_older
    if not (code.has_steps or code.has_exit_handlers or finalises):
        yield
        return
    lock = probe.claim(
        scratch.folder, collection.early_checks.aware_files() | collection.fork_safety.reader_files
    )
    try:
        pid = fork(lambda: probe.rehearse(suite.session, code, writers, scratch.folder, lock, finalises))
    finally:
        os.close(lock)
    process = psutil.Process(pid)
    try:
        yield
    finally:
        kill(process)


def claim_files(scratch: Scratch, written: Sequence[Descriptor]) -> None:
    """Note the files that this process is writing, which each worker's own start-up will open again."""
    for descriptor in written:
        if descriptor.is_file:
            with Claims(scratch.folder).locked(descriptor.path) as held:
                held.claim = Claim(descriptor.path, "main-0", os.getpid(), START_UP, is_open=True)


def share_claimed_files(scratch: Scratch, written: Sequence[Descriptor]) -> None:
    """Append to the files that workers have opened too, so as not to write over what they have written."""
    shared = {claim.path for claim in Claims(scratch.folder).all() if claim.is_shared}
    for descriptor in written:
        with contextlib.suppress(OSError):  # it has been closed
            if descriptor.path in shared:
                append_from_now_on(descriptor)


def weigh_endings(
    suite: CollectedSuite, pool: WorkerPool, launcher: Launcher, events: Events, stopping: StopReasons
) -> None:
    """Once the last worker has gone: count their verdicts, keep their files, and do what they have put off."""

    def run_control(worker: WorkerSpec) -> WorkerSpec | None:
        spec = launcher.control_for(worker)
        return spec if pool.run_without_tests(spec, lambda: stopping.must_stop() >= Stop.INTERRUPT) else None

    shares = Shares(suite, events)
    endings = Endings(pool.scratch.folder, events, shares, run_control)
    endings.weigh(list(pool.gone.values()))
    Claims(pool.scratch.folder).restore()
    shares.keep(pool.scratch.folder)
    endings.carry_out_effects()
    if status := endings.status:
        suite.collection.afterwards.add(functools.partial(_fail, suite.session, status), at_exit=False)


def _fail(session: pytest.Session, status: int) -> None:
    """Set the session's status last of all. The same hook has seen nothing wrong here, and may have set it to 0."""
    if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        session.exitstatus = status
