"""Processes that tests leave behind, which have become the fork server's children."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from outlast._pytest.compat import xdist
from outlast._pytest.engine.model import Test
from outlast._pytest.ipc import orphans
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._system import processes


def left(server: int, scratch: Path | None) -> list[psutil.Process]:
    """The processes that tests have left, once no worker is alive. Give `scratch` where orphans cannot be adopted."""
    escaped = set(orphans.find(scratch)) - set(processes.descendants(os.getpid())) if scratch else ()
    return [*processes.descendants(server), *escaped]


def find(look: Callable[[], list[psutil.Process]]) -> list[psutil.Process]:
    """The processes that `look` still finds after a moment."""
    give_up = time.monotonic() + 0.1
    while (found := look()) and time.monotonic() < give_up:
        time.sleep(0.01)
    return found


def end_all(look: Callable[[], list[psutil.Process]], grace: float) -> list[str]:
    """End the processes that `look` finds. Returns a line for each that did not leave by itself."""
    described: dict[psutil.Process, str] = {}
    if not find(look):
        return []
    survivors = orphans.PatientTermination(
        look, grace, on_signal=lambda process: described.setdefault(process, describe(process))
    ).wait()
    return [
        f"{'could not end' if process in survivors else 'ended'} {text}"
        for process, text in described.items()
    ]


def of_worker(
    server: int, pid: int | None, others: set[int | None], files: Path, spec: WorkerSpec, only: Test | None
) -> list[psutil.Process]:
    """A worker, all below it, and the orphans that came from it, or `only` from that test of it."""
    if (children := processes.child_pids(server)) is not None and children <= others:
        return []  # which spares most crashes a walk over every process
    tree = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(server).children():
            if child.pid == pid or (child.pid not in others and _came_from(child, files, spec, only)):
                tree += processes.with_descendants([child])
    return tree


def _came_from(orphan: psutil.Process, files: Path, spec: WorkerSpec, only: Test | None) -> bool:
    try:
        environment = orphan.environ()
        if only:
            return _test_of(environment) == only.item.nodeid
        # A child that only forked shows the main process's environment, but holds the worker's files.
        return environment.get(xdist.WORKER) == spec.environment[xdist.WORKER] or any(
            file.path.startswith(str(files)) for file in orphan.open_files()
        )
    except psutil.Error:
        return False


def describe(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        if test := _test_of(process.environ()):
            return f"{processes.describe(process)}, left by {test}"
    return processes.describe(process)


def _test_of(environment: dict[str, str]) -> str:
    return environment.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]


def end_adopted(suite_processes: list[psutil.Process]) -> None:
    """After the fork server's death: end all that has come to the main process, but not the suite's own."""

    def adopted() -> list[psutil.Process]:
        # One walk: between two, a dying worker's child could move from below it to below us.
        everyone = processes.descendants(os.getpid())
        own = set(processes.with_descendants(suite_processes))
        return [process for process in everyone if process not in own]

    processes.end(adopted, grace=0)
    for child in psutil.Process().children():
        if child not in suite_processes:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)
