"""Commands on this machine, each under a supervisor."""

from collections.abc import Callable
from typing import ClassVar

from outlast._campaign.backends.interface import Command, Ending, Progress
from outlast._campaign.backends.supervisors import SupervisorDied, Supervisors
from outlast._system.processes import describe_exit
from outlast._system.quantities import format_duration


class LocalBackend:
    outlives_runner: ClassVar[bool] = False

    def __init__(self, supervisors: Supervisors, warn: Callable[[str], None]) -> None:
        self._supervisors = supervisors
        self._warn = warn

    def missing(self) -> str | None:
        return None

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        timeout = float(command.timeout) if command.timeout else None
        request = (command.argv, command.env, command.workdir, str(command.log), timeout)
        try:
            end, detail, seconds, survivors = await self._supervisors.run(command.token, *request)
        except SupervisorDied:
            return Ending("lost", "the process that watched it was killed")
        for survivor in survivors:
            self._warn(f"could not end {survivor}")
        if end == "cancelled":
            return Ending("cancelled", None, seconds)
        if end == "timeout":
            return Ending("timeout", f"timeout after {format_duration(timeout or 0)}", seconds)
        if end == "unstarted":
            return Ending("failed", detail)
        if detail:
            return Ending("failed", f"{'killed by ' * (detail < 0)}{describe_exit(detail)}", seconds)
        return Ending("passed", None, seconds)

    async def adopt(
        self, command: Command, report: Callable[[Progress], None], job_id: str | None, since: float
    ) -> Ending:
        return Ending("lost", "its runner died")

    def cancel(self, token: str) -> None:
        self._supervisors.cancel(token)

    async def close(self) -> None:
        pass
