"""What the sweep sees of Slurm."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from outlast._campaign.backends.interface import BackendServices, Command, Ending, Progress, QueueBackend
from outlast._campaign.backends.slurm import dialect
from outlast._campaign.backends.slurm.cluster import Cluster, Pace
from outlast._campaign.backends.slurm.job import Job
from outlast._system.quantities import parse_duration

_GRACE = "OUTLAST_SLURM_GRACE"


class SlurmBackend(QueueBackend):
    def __init__(self, services: BackendServices, pace: Pace | None = None) -> None:
        self._services = services
        self._pace = pace
        self._clusters: dict[str | None, Cluster] = {}
        self._jobs: dict[str, Job] = {}

    def missing(self) -> str | None:
        if absent := ", ".join(name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)):
            return f"{absent} not found on PATH; run outlast on a machine that can submit Slurm jobs"
        # Slurm's programs would each wait a minute for the file to appear.
        if (conf := os.environ.get("SLURM_CONF")) and not Path(conf).is_file():
            return f"SLURM_CONF names {conf}, which is not a file"
        try:
            _users_pace()
        except ValueError as error:
            return f"{_GRACE}: {error}"
        return None

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        cluster = self._cluster(dialect.cluster_of(command.options))
        return await self._finish(command.token, Job(cluster, command, report))

    async def adopt(
        self, command: Command, report: Callable[[Progress], None], job_id: str | None, since: float
    ) -> Ending:
        number, _, name = (job_id or "").partition(";")
        job = Job(self._cluster(name or dialect.cluster_of(command.options)), command, report)
        job.assume_submitted(number or None, since)
        return await self._finish(command.token, job)

    def cancel(self, token: str) -> None:
        if job := self._jobs.get(token):
            job.stop()

    async def close(self) -> None:
        for cluster in self._clusters.values():
            await cluster.close()

    def _cluster(self, name: str | None) -> Cluster:
        if name not in self._clusters:
            self._clusters[name] = Cluster(self._services, name, self._pace or _users_pace())
        return self._clusters[name]

    async def _finish(self, token: str, job: Job) -> Ending:
        self._jobs[token] = job
        try:
            return await job.finish()
        finally:
            del self._jobs[token]


def _users_pace() -> Pace:
    return Pace(grace=parse_duration(os.environ[_GRACE])) if os.environ.get(_GRACE) else Pace()
