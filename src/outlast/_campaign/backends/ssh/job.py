"""One command on its way to a host, and its files on their way back."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from outlast._campaign.backends.interface import Command, Ending, Progress
from outlast._campaign.backends.ssh import messages


@dataclass(eq=False)
class Job:
    command: Command
    report: Callable[[Progress], None]
    ending: asyncio.Future[Ending] = field(default_factory=asyncio.Future)

    def order(self, home: str, host: str, slot: int) -> messages.Start:
        command, workdir = self.command, Path(self.command.workdir)
        shared = command.partition.folder is None
        # The state folder may be below the campaign's, and the agent has to recognise paths into it.
        state = Path(command.env["OUTLAST_STAGE"]).parents[1]
        if not shared and workdir.is_relative_to(home) and not workdir.is_relative_to(state):
            workdir = workdir.relative_to(home)
        env = {**command.env, "OUTLAST_HOST": host, "OUTLAST_SLOT": str(slot)}
        request = command.request._replace(env=env, workdir=str(workdir), cap=None)
        return messages.Start(command.token, request, dict(command.cpus), shared)

    def store(self, piece: messages.Wrote) -> None:
        """Appends a piece to its file. Raises `ValueError` for a path that would lead out of the attempt's folder."""
        if piece.kind != "output":
            path = self.command.log if piece.kind == "log" else self.command.setup_log
        elif {"", ".", ".."}.isdisjoint(piece.path.split("/")):
            path = Path(self.command.env["OUTLAST_OUTPUT"], piece.path)
        else:
            raise ValueError(f"{piece.path!r:.200} is no file's name")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(piece.data)
        except OSError as error:  # this machine's trouble, and not the host's
            self.end(error)

    def end(self, how: Ending | Exception) -> None:
        if self.ending.done():
            return
        if isinstance(how, Ending):
            self.ending.set_result(how)
        else:
            self.ending.set_exception(how)
