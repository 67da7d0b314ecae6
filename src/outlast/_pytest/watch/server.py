"""The server of `--outlast-watch`: a fresh interpreter that has imported the suite's libraries, and forks each run."""

import atexit
import contextlib
import os
import pickle
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest

from outlast._pytest.common.forking import fork
from outlast._pytest.common.output import flush_streams
from outlast._pytest.compat import interpreter
from outlast._pytest.fork_server.import_plan import ImportPlan
from outlast._pytest.fork_server.preloading import Preloader, UnsafeImport
from outlast._pytest.inputs import states
from outlast._pytest.inputs.observer import Observer
from outlast._pytest.inputs.paths import status_of
from outlast._pytest.inputs.project import Project
from outlast._pytest.watch.run import STALE, Findings, WatchedRun
from outlast._pytest.worker import isolation, spawned
from outlast._system import processes
from outlast._system.processes import STOP_SIGNALS
from outlast._system.reaper import Reaper
from outlast._system.unpatched import readable

RUN, STOP = "run", "stop"  # the watcher's orders; a run's exit status is the answer
_TIME_TO_STOP = 10  # seconds, for an interrupted run
_OWN_MODULES = ("main.plugin", "main.history.reuse", "engine.affected.witness", "worker.stretches")


class Setup(NamedTuple):
    descriptor: int  # of the connection to the watcher
    argv: list[str]
    arguments: list[str]
    project: Project
    findings: Findings | None
    restarts: int = 0


def command(setup: Setup, folder: Path, path: list[str]) -> list[str]:
    (folder / "setup").write_bytes(pickle.dumps(setup))
    return [*spawned.python(__name__), str(folder / "setup"), *path]


def main(file: str) -> NoReturn:
    server = Server(pickle.loads(Path(file).read_bytes()), Path(file).parent)
    server.serve()
    os._exit(0)  # the libraries' exit handlers have nothing of this process's to finish


class Server:
    def __init__(self, setup: Setup, folder: Path) -> None:
        self._setup, self._folder = setup, folder
        self._signalled = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_signal)
        self._installation = setup.project.installation()
        self._preload()
        os.set_inheritable(setup.descriptor, False)
        self._watcher = Connection(setup.descriptor)
        self._reaper = Reaper()

    def _note_signal(self, *_: object) -> None:
        """It has come from the terminal, so the run has had it too. The watcher says when to exit."""
        self._signalled = True

    def _preload(self) -> None:
        setup, path, environment, here = self._setup, list(sys.path), dict(os.environ), Path.cwd()
        sys.argv[:] = setup.argv
        plan = setup.findings.plan if setup.findings else ImportPlan([], frozenset(), frozenset(), {})
        for name in _OWN_MODULES:
            __import__(f"outlast._pytest.{name}")
        observer, preloader = Observer(setup.project), Preloader(plan)
        try:
            self._libraries = preloader.load(setup.restarts)
        except UnsafeImport as unsafe:
            assert setup.findings is not None
            again = setup._replace(
                findings=setup.findings._replace(plan=unsafe.plan), restarts=setup.restarts + 1
            )
            os.chdir(here)
            os.execve(sys.executable, command(again, self._folder, path), environment)
        self._observed = observer.take()
        observer.close()
        os.environb.update(preloader.variables_set)
        self._offsets = preloader.open_files.offsets()

    def _is_stale(self) -> bool:
        for path, changed_by in (self._observed.read | self._observed.modules).items():
            status = status_of(path)
            if status is None or status.st_ctime_ns > changed_by:
                return True
        answers = self._observed.answers.items()
        is_answered_anew = any(
            states.answer(self._setup.project, *asked) != answer for asked, answer in answers
        )
        # A library may have failed to import a package that is there now.
        return is_answered_anew or self._setup.project.installation() != self._installation

    def serve(self) -> None:
        is_old = self._setup.findings is not None  # or else it has been started for this very run
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                if self._watcher.recv() == RUN:
                    self._signalled = False
                    is_stale = is_old and self._is_stale()
                    is_old = True
                    self._watcher.send(STALE if is_stale else self._wait_for(fork(self._run)))
        processes.end_descendants()
        self._reaper.reap()

    def _wait_for(self, run: int) -> int:
        """Interrupt the run if the watcher speaks or goes. Returns its exit status."""
        waited_on, give_up_at = [self._reaper.fileno(), self._watcher.fileno()], float("inf")
        while (code := self._reaper.reap().codes.get(run)) is None:
            if self._watcher.fileno() in readable(waited_on, 1):
                waited_on, give_up_at = waited_on[:1], time.monotonic() + _TIME_TO_STOP
                if not self._signalled:
                    os.kill(run, signal.SIGINT)
            elif time.monotonic() > give_up_at:
                os.kill(run, signal.SIGKILL)
        return code

    def _run(self) -> None:
        self._reaper.close()
        self._watcher.close()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        isolation.own_offsets(self._offsets)
        plugin = WatchedRun(self._folder, self._observed, self._libraries, self._setup.findings)
        code = int(pytest.ExitCode.INTERRUPTED)

        def leave() -> None:
            flush_streams()
            os._exit(code)

        atexit.register(leave)  # after the run's own handlers, and before the libraries'
        with contextlib.suppress(KeyboardInterrupt):
            code = int(pytest.main(self._setup.arguments, plugins=[plugin]))
            interpreter.wait_for_threads()
        interpreter.run_exit_handlers()
