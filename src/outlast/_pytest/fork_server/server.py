"""The fork server, from which workers are forked: a copy of the main process, or else a preloading interpreter.

Orphans of the workers become its children, and it ends them all if the main process dies.
"""

import _socket
import contextlib
import os
import shutil
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

from outlast._pytest.common import heap
from outlast._pytest.common.forking import fork
from outlast._pytest.ipc import orphans, pickling
from outlast._pytest.ipc.messages import Exited, Forked, WorkerSpec
from outlast._system import processes
from outlast._system.reaper import Reaper
from outlast._system.unpatched import readable

_MANY_REPLACEMENTS = 40  # huge pages cost as much as they save in this many


class Workers(NamedTuple):
    """What a fork server is to do for them."""

    run: Callable[[WorkerSpec], NoReturn]  # in the fork
    # Before the first replacement, which a run with no failure may never need
    warm_up: Callable[[], None] | None = None


class ForkServer:
    def __init__(self, main: _socket.socket, workers: Workers, mask: set[Any], job: int) -> None:
        """Workers are to have the signal mask `mask`, and the process group `job`."""
        self._main, self._workers, self._mask = main, workers, mask
        self._replacements = 0
        self._numbers: dict[int, int] = {}  # by pid
        # A group of its own, to outlive a kill of the whole job. Workers go back, for Ctrl-C and Ctrl-Z.
        self._job = job
        os.setpgid(0, 0)
        processes.continue_on_parent_death()
        self._reaper = Reaper()

    def serve(self, suite_processes: list[psutil.Process], scratch: Path) -> None:
        """Start workers until the main process dies. Then end them, and what the suite had started from there."""
        inbox, main = pickling.Inbox(), self._main.fileno()
        with contextlib.suppress(ConnectionError):
            while True:
                # Not for ever: a library's handler for forks may have taken SIGCHLD over.
                if main in readable([main, self._reaper.fileno()], 1):
                    if not (data := self._main.recv(1 << 16)):
                        break
                    for spec in inbox.feed(data):
                        self._main.sendall(pickling.frame(self._start_worker(spec)))
                for pid, code in self._reaper.reap().codes.items():
                    if pid in self._numbers:
                        self._main.sendall(pickling.frame(Exited(self._numbers.pop(pid), code)))
        others = processes.with_descendants(suite_processes)
        others += [] if self._reaper.adopts else orphans.find(scratch)

        def find() -> list[psutil.Process]:
            return [*processes.descendants(os.getpid()), *filter(processes.is_alive, others)]

        orphans.PatientTermination(find, grace=1, workers=self._numbers).wait()
        shutil.rmtree(scratch, ignore_errors=True)

    def _start_worker(self, spec: WorkerSpec) -> Forked | Exited:
        if spec.is_replacement:
            self._replacements += 1
            if self._replacements == 1 and self._workers.warm_up:
                self._workers.warm_up()
            elif self._replacements == _MANY_REPLACEMENTS:
                heap.use_huge_pages()
        try:
            pid = fork(lambda: self._become_worker(spec))
        except OSError as error:
            return Exited(spec.number, 1, f"cannot fork: {error.strerror}")
        self._numbers[pid] = spec.number
        return Forked(spec.number, pid)

    def _become_worker(self, spec: WorkerSpec) -> NoReturn:
        os.setpgid(0, self._job)
        self._reaper.close()
        self._main.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        self._workers.run(spec)
