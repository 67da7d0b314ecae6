"""Commands on this machine, each under a supervisor."""

from collections.abc import Callable
from typing import ClassVar

from outlast._campaign.backends.interface import Command, Ending, Progress
from outlast._campaign.backends.supervisors import SupervisorDied, Supervisors
from outlast._system.quantities import format_duration


class LocalBackend:
    outlives_runner: ClassVar[bool] = False

    def __init__(self, supervisors: Supervisors) -> None:
        self._supervisors = supervisors

    def missing(self) -> str | None:
        return None

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        request = (command.argv, command.env, command.workdir, str(command.log), command.timeout)
        try:
            outcome, reason, seconds, survivors = await self._supervisors.run(command.token, *request)
        except SupervisorDied:
            return Ending("lost", "the process that watched it was killed")
        for survivor in survivors:
            self._supervisors.warn(f"could not end {survivor}")
        if outcome == "timeout":
            reason = f"timeout after {format_duration(command.timeout or 0)}"
        return Ending(outcome, reason, seconds)

    async def adopt(
        self, command: Command, report: Callable[[Progress], None], job_id: str | None, since: float
    ) -> Ending:
        return Ending("lost", "its runner died")

    def cancel(self, token: str) -> None:
        self._supervisors.cancel(token)

    async def close(self) -> None:
        pass
