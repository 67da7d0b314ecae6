"""Commands on this machine, each under a supervisor."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from outlast._campaign.backends.cores import Claim, Cores, TooFewCores
from outlast._campaign.backends.interface import Command, Ending, Progress, Usage
from outlast._campaign.backends.supervisors import SupervisorDied, Supervisors
from outlast._campaign.supervisor.requests import Run
from outlast._system.machine import cpu_model
from outlast._system.quantities import format_duration
from outlast._system.unpatched import kernel_text

_GOVERNOR = Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")


class LocalBackend:
    def __init__(self, supervisors: Supervisors) -> None:
        self._supervisors = supervisors
        self._cores = Cores()

    def missing(self) -> str | None:
        return None

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        return await self.serve(command.token, command.request, command.cpus, report)

    async def serve(
        self, token: str, request: Run, cpus: Mapping[str, int], report: Callable[[Progress], None]
    ) -> Ending:
        try:
            claim = self._cores.claim(token, cpus)
        except TooFewCores as error:
            return Ending("failed", str(error))
        try:
            if not claim.decided.is_set():
                report(Progress(None, "waiting for cores"))
                await claim.decided.wait()
                report(Progress(None, None))
            return Ending("cancelled") if claim.is_cancelled else await self._run(request, claim)
        finally:
            self._cores.release(claim)

    async def _run(self, request: Run, claim: Claim) -> Ending:
        request.env.update(claim.variables)
        system, governor, load = os.uname(), kernel_text(_GOVERNOR).strip(), round(os.getloadavg()[0], 2)
        try:
            ran = await self._supervisors.run(claim.token, request, partial(self._cores.confine, claim))
        except SupervisorDied:
            return Ending("lost", "the process that watched it was killed")
        if ran is None:
            return Ending("cancelled")
        for survivor in ran.survivors:
            self._supervisors.warn(f"could not end {survivor}")
        ended, reason = ran.ended, ran.ended.reason
        if ended.outcome == "timeout":
            reason = f"timeout after {format_duration(request.timeout or 0)}"
        usage = Usage(
            host=system.nodename,
            cpu=cpu_model(),
            governor=governor,
            kernel=system.release,
            load=load,
            cpu_seconds=ended.cpu_seconds,
            peak_bytes=ended.peak_bytes,
        )
        return Ending(ended.outcome, reason, ended.seconds, usage, ended.status).of_part(ran.part)

    def cancel(self, token: str) -> None:
        self._cores.cancel(token)
        self._supervisors.cancel(token)

    async def close(self) -> None:
        pass
