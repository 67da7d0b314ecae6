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
from outlast._pytest.ipc.scratch import RANK_CODE, RANK_EXITED, RANK_PID
from outlast._system import processes
from outlast._system.clock import Laps

_TIME_TO_LEAVE = 2.0  # seconds, for the launcher after its last rank
_TIME_TO_APPEAR = 30.0  # seconds, for a rank after the one before it
_TIME_TO_TELL = 2.0  # seconds, for a rank's parent after its child's end


class MpiJob:
    """To the fork server the launcher is one child, with the number of the first rank's worker."""

    def __init__(self, spec: WorkerSpec, workers: Sequence[WorkerProxy], scratch: Path) -> None:
        self.spec, self.workers, self._scratch = spec, workers, scratch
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
        """Once the ranks have gone: end the launcher, unless it leaves by itself. Returns whether it has gone."""
        if self._end_at is None:
            is_orderly = all(worker.channel.row[RANK_EXITED] for worker in self.workers)
            self._end_at = time.monotonic() + (_TIME_TO_LEAVE if is_orderly else 0)
        if not (self._termination or self.exit) and self.pid and time.monotonic() >= self._end_at:
            with contextlib.suppress(psutil.Error):
                launcher = psutil.Process(self.pid)
                self._termination = processes.Termination(
                    lambda: processes.with_descendants([launcher]), processes.GRACE
                )
        if self._termination and not self._termination.poll():
            return self._termination.given_up
        return self.exit is not None
