"""One run of an MPI launcher, and the workers that it starts. `worker/mpi_rank.py` is the other end."""

import contextlib
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from outlast._pytest.common.output import read_path_cut
from outlast._pytest.engine.workers.proxy import WorkerProxy
from outlast._pytest.ipc import orphans
from outlast._pytest.ipc.messages import Exited, WorkerSpec
from outlast._pytest.ipc.scratch import RANK_CODE, RANK_EXITED, RANK_PID, Scratch
from outlast._system import processes
from outlast._system.clock import Laps

_TIME_TO_LEAVE = 2.0  # seconds, for the launcher after its last rank
_TIME_TO_APPEAR = 30.0  # seconds, for a rank after the one before it
_TIME_TO_TELL = 2.0  # seconds, for a rank's parent after its child's end


class MpiJob:
    """To the fork server the launcher is one child, with the number of the first rank's worker."""

    def __init__(self, spec: WorkerSpec, workers: Sequence[WorkerProxy], scratch: Scratch) -> None:
        self.spec, self.workers, self._scratch = spec, workers, scratch.folder
        self._file = scratch.mpi_job(spec.number)
        self.pid: int | None = None
        self.exit: Exited | None = None
        self._ranks: dict[WorkerProxy, psutil.Process] = {}
        self._laps = Laps()
        self._missed: dict[WorkerProxy, float] = {}  # for how many seconds each has had no process
        self._end_at: float | None = None
        self._termination: processes.Termination | None = None

    def process_of(self, worker: WorkerProxy) -> list[psutil.Process]:
        """The rank's live process, if it has one. Under srun that is no descendant of ours."""
        return [each for each in [self._ranks.get(worker)] if each and processes.is_alive(each)]

    def look(self) -> None:
        """Tell each worker's proxy what has become of its process."""
        seconds = self._laps.take()
        for worker in self.workers:
            row = worker.channel.row
            if worker.pid is None and row[RANK_PID]:
                self._missed.clear()
                worker.pid = int(row[RANK_PID])
                # Under a launcher with process ids of its own, that may be anybody's here.
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(worker.pid)
                    if process.environ().get(orphans.MARK) == str(self._scratch):
                        self._ranks[worker] = process
            if worker.exit:
                continue
            if row[RANK_EXITED]:
                worker.note_exit(Exited(worker.spec.number, int(row[RANK_CODE])))
            elif self.exit:
                worker.note_exit(Exited(worker.spec.number, self.exit.code or 1, self._last_words(self.exit)))
            elif worker.terminate_at and worker not in self._ranks:
                # It is to be ended, and has no process that we know of. Any that it has goes with the launcher.
                worker.note_exit(Exited(worker.spec.number, -signal.SIGKILL))
            elif self._ranks and not (worker.pid and psutil.pid_exists(worker.pid)):
                self._miss(worker, seconds)

    def _miss(self, worker: WorkerProxy, seconds: float) -> None:
        """Give up on a rank that has no process while another has had one. A damaged launcher may never tell."""
        missed = self._missed[worker] = self._missed.get(worker, 0) + seconds
        if missed > (_TIME_TO_TELL if worker.pid else _TIME_TO_APPEAR):
            how = "it has gone with its parent" if worker.pid else "it never appeared beside the other ranks"
            launcher = Path(self.spec.command[0]).name
            worker.note_exit(Exited(worker.spec.number, 1, f"{how}, and {launcher} has not noticed"))

    def _last_words(self, exit: Exited) -> str:
        how = exit.error or processes.describe_exit(exit.code)
        said = read_path_cut(self.workers[0].channel.path("launcher"), 1 << 14).replace("\0", "").strip()
        return f"{Path(self.spec.command[0]).name} ended with {how}\n\n{said}".strip()

    def finish(self) -> bool:
        """Once the ranks have gone: end what is left of the job, unless that leaves by itself. Returns whether it has.

        A rank that was still starting when its launcher died would otherwise take the tests of its slot's next worker.
        """
        is_orderly = all(worker.channel.row[RANK_EXITED] for worker in self.workers)
        if self._end_at is None:
            self._file.unlink(missing_ok=True)  # first, so that a rank either finds no file or is found
            self._end_at = time.monotonic() + (_TIME_TO_LEAVE if is_orderly else 0)
        if self._termination is None:
            if is_orderly and self.exit and not self.exit.code:
                return True
            if not (self.exit or (self.pid and time.monotonic() >= self._end_at)):
                return False
            self._termination = processes.Termination(
                lambda: processes.matching(self._is_ours), processes.GRACE
            )
        if not self._termination.poll():
            return self._termination.given_up
        return self.exit is not None

    def _is_ours(self, process: psutil.Process) -> bool:
        """The ranks' parents have the job's file among their arguments, wherever in the tree they now are."""
        is_launcher = process.pid == self.pid and not self.exit
        return is_launcher or str(self._file) in process.cmdline()
