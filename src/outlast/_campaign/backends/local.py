"""Commands on this machine, each under a supervisor."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from outlast._campaign.backends.interface import Command, Ending, Progress, Usage
from outlast._campaign.backends.supervisors import SupervisorDied, Supervisors
from outlast._system.quantities import format_duration

_GOVERNOR = Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")


class LocalBackend:
    def __init__(self, supervisors: Supervisors) -> None:
        self._supervisors = supervisors

    def missing(self) -> str | None:
        return None

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        logs = str(command.log), str(command.setup_log) if command.setup or command.teardown else None
        scripts = command.setup, command.argv, command.teardown
        system, machine = os.uname(), (_cpu_model(), _governor())
        cap = command.cap and tuple(command.cap)
        load = round(os.getloadavg()[0], 2)
        try:
            reply = await self._supervisors.run(
                command.token, *scripts, command.env, command.workdir, *logs, command.timeout, cap
            )
        except SupervisorDied:
            return Ending("lost", "the process that watched it was killed")
        if reply is None:
            return Ending("cancelled")
        part, (outcome, reason, status, seconds, *used), survivors = reply
        for survivor in survivors:
            self._supervisors.warn(f"could not end {survivor}")
        if outcome == "timeout":
            reason = f"timeout after {format_duration(command.timeout or 0)}"
        usage = Usage(system.nodename, *machine, system.release, load, *used)
        return Ending(outcome, reason, seconds, usage, status).of_part(part)

    def cancel(self, token: str) -> None:
        self._supervisors.cancel(token)

    async def close(self) -> None:
        pass


@functools.cache
def _cpu_model() -> str:
    """Arm and POWER have no `model name`. Slurm's wrapper reads the same lines."""
    found = re.search(r"^(?:model name|CPU part|cpu)\t+: (.*)", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return " ".join(found[1].split()) if found else ""


def _governor() -> str:
    return _text(_GOVERNOR).strip()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
