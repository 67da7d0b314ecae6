"""What the sweep sees of ssh."""

import shutil
from collections.abc import Callable

from outlast._campaign.backends.interface import BackendServices, Command, Ending, Progress
from outlast._campaign.backends.ssh.hosts import Hosts


class SshBackend:
    def __init__(self, services: BackendServices) -> None:
        self._services = services
        self._partitions: dict[int, Hosts] = {}  # by the `id` of each

    def missing(self) -> str | None:
        return None if shutil.which("ssh") else "ssh not found on PATH; install OpenSSH's client"

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        if (key := id(command.partition)) not in self._partitions:
            self._partitions[key] = Hosts(command.partition, self._services)
        return await self._partitions[key].run(command, report)

    def cancel(self, token: str) -> None:
        for hosts in self._partitions.values():
            hosts.cancel(token)

    async def close(self) -> None:
        for hosts in self._partitions.values():
            hosts.close()
