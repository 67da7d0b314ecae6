"""The preloading fork server: a fresh interpreter that has imported the suite's libraries, but not the suite.

Its forks start pytest and collect, as spawned workers do.
"""

import _socket
import contextlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

from outlast._pytest.fork_server.import_plan import ImportPlan
from outlast._pytest.fork_server.preloading import Preloader, UnsafeImport
from outlast._pytest.fork_server.server import ForkServer, Workers
from outlast._pytest.ipc import pickling
from outlast._pytest.ipc.messages import Preloaded, WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.worker import isolation, spawned


class Preload(NamedTuple):
    """How the main process wants the server started."""

    plan: ImportPlan
    folder: Path  # in which pytest was started
    path: list[str]
    argv: list[str]
    environment: dict[str, str]


class _Handover(NamedTuple):
    preload: Preload
    main: int  # the socket
    mask: set[Any]
    job: int
    suite_processes: list[int]
    restarts: int = 0


def start(
    preload: Preload, scratch: Path, main: _socket.socket, mask: set[Any], suite: list[psutil.Process]
) -> NoReturn:
    """Turn a child of the main process into the server. Until it serves, the first fork server is there to clear up."""
    _execute(_Handover(preload, main.fileno(), mask, os.getpgrp(), [each.pid for each in suite]), scratch)


def _execute(handover: _Handover, scratch: Path) -> NoReturn:
    file, preload = scratch / "preload", handover.preload
    file.write_bytes(pickle.dumps(handover))
    os.set_inheritable(handover.main, True)
    os.chdir(preload.folder)
    os.execve(sys.executable, [*spawned.python(__name__), str(file), *preload.path], preload.environment)


def main(file: str) -> NoReturn:
    folder = Path(file).parent
    handover: _Handover = pickle.loads(Path(file).read_bytes())
    preload, socket = handover.preload, _socket.socket(fileno=handover.main)
    os.set_inheritable(handover.main, False)
    sys.argv[:] = preload.argv
    scratch, suite_processes = Scratch(folder), []
    for pid in handover.suite_processes:
        with contextlib.suppress(psutil.Error):
            suite_processes.append(psutil.Process(pid))
    # A library that keeps `sys.stdout` writes past pytest's own stream, and must not lag behind it.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    preloader = Preloader(preload.plan)
    try:
        libraries = preloader.load(handover.restarts)
    except UnsafeImport as unsafe:
        again = handover._replace(preload=preload._replace(plan=unsafe.plan), restarts=handover.restarts + 1)
        _execute(again, folder)
    offsets = preloader.open_files.offsets()

    def run(spec: WorkerSpec) -> NoReturn:
        if not spec.preloaded:
            spawned.start(scratch, spec, preload.folder, preload.path)
        isolation.own_offsets(offsets)
        spawned.run_preloaded(scratch, spec, libraries)

    server = ForkServer(socket, Workers(run), handover.mask, handover.job)
    told = Preloaded(libraries.packages, preload.plan.left_out)
    with contextlib.suppress(ConnectionError):
        socket.sendall(pickling.frame(told))
    server.serve(suite_processes, folder)
    os._exit(0)
