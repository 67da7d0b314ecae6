"""Runs on a host: starts the commands that the runner sends, and sends back all that they write."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from outlast._campaign.backends.interface import Ending
from outlast._campaign.backends.local import LocalBackend
from outlast._campaign.backends.ssh import messages
from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.supervisor.folders import remove
from outlast._campaign.supervisor.requests import Run
from outlast._campaign.waiting import Loop, at_most
from outlast._remote.connection import Closed, Connection

_PIECE = 1 << 19
_LOOK = 0.1  # seconds between looks at a running command's logs, and at most between heartbeats
_PATIENCE = 300  # looks, for a network file system to show a new folder


class Agent:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._send = connection, connection.send
        self.supervisors = Supervisors(".", lambda text: self._send(messages.Said(text)))
        self._local = LocalBackend(self.supervisors)
        self._cancelled: set[str] = set()

    async def serve(self, temporary: Path) -> None:
        readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._connection.fileno(), readable.set)
        self._send(messages.Ready())
        async with asyncio.TaskGroup() as tasks:
            while True:
                readable.clear()
                for message in self._connection.receive(0):
                    if isinstance(message, messages.Start):
                        tasks.create_task(self._serve(message, temporary / message.token))
                    else:
                        self._cancelled.add(message.token)
                await at_most(_LOOK, readable)

    async def _serve(self, start: messages.Start, own: Path) -> None:
        if start.shared:
            await _await_folder(Path(start.request.env["OUTLAST_OUTPUT"]))
        request, sent = _on_this_host(start, own), Counter[Path]()
        logs = {
            Path(request.log): messages.Wrote(start.token, "log", b""),
            Path(request.setup_log): messages.Wrote(start.token, "setup_log", b""),
        }
        running = asyncio.create_task(self._local.serve(start.token, request, start.cpus, lambda _: None))
        over = False
        while not over:
            over = bool((await asyncio.wait([running], timeout=_LOOK))[0])
            if start.token in self._cancelled:
                self._local.cancel(start.token)
            for path, piece in logs.items():
                with contextlib.suppress(FileNotFoundError):
                    sent[path] = await self._send_file(piece, path, sent[path])
        ending, output = running.result(), Path(request.env["OUTLAST_OUTPUT"])
        try:
            if ending.outcome != "cancelled":
                for path in filter(Path.is_file, output.rglob("*")):
                    piece = messages.Wrote(start.token, "output", b"", str(path.relative_to(output)))
                    self._send(piece)  # the file may be empty
                    await self._send_file(piece, path, 0)
        except OSError as error:
            ending = Ending("failed", f"cannot read {error.filename}: {error.strerror}", None, ending.usage)
        self._send(messages.Finished(start.token, ending))
        with contextlib.suppress(OSError):  # the whole folder goes at the end
            await self.supervisors.call(remove, str(own))

    async def _send_file(self, piece: messages.Wrote, path: Path, start: int) -> int:
        """Sends a file from `start` to its present end, which it returns. The command may never stop writing."""
        with path.open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            for place in range(start, end, _PIECE):
                self._send(piece._replace(data=os.pread(file.fileno(), min(_PIECE, end - place), place)))
                await asyncio.sleep(0)
        return end


async def _await_folder(folder: Path) -> None:
    for _ in range(_PATIENCE if folder.parents[2].is_dir() else 0):
        for parent in folder.parents[1::-1]:  # listing one makes NFS forget that a name was missing from it
            with contextlib.suppress(OSError), os.scandir(parent):
                pass
        if folder.is_dir():
            return
        await asyncio.sleep(_LOOK)
    raise OSError(f"it does not see {folder}; {messages.UNSHARED}")


def _on_this_host(start: messages.Start, own: Path) -> Run:
    """The command, with this host's folders in the place of the runner's, also where `env` or `workdir` names them."""
    request, names = start.request, ["OUTLAST_TMP", "OUTLAST_OUTPUT"]
    if not start.shared:
        names.append("OUTLAST_STAGE")
    for name in names:
        (own / name).mkdir(parents=True)

    def moved(text: str) -> str:
        for name in names:  # in this order, since the first path begins with the second
            text = text.replace(request.env[name], str(own / name))
        return text

    env = {name: moved(value) for name, value in request.env.items()} | {"OUTLAST_PYTHON": sys.executable}
    workdir = str(Path(moved(request.workdir)).absolute())
    return request._replace(env=env, workdir=workdir, log=f"{own}/run.log", setup_log=f"{own}/setup.log")


async def _main(connection: Connection) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    agent = Agent(connection)
    # The folder goes first: the agent may be killed while it waits for a command that ignores SIGTERM.
    try:
        with tempfile.TemporaryDirectory(prefix="outlast-", ignore_cleanup_errors=True) as temporary:
            await agent.serve(Path(temporary))
    finally:
        await agent.supervisors.close()


def main() -> None:
    try:
        with asyncio.Runner(loop_factory=Loop) as runner:
            runner.run(_main(Connection(messages.CODEC)))
    except* (Closed, asyncio.CancelledError):
        pass
    except* OSError as errors:
        print(errors.exceptions[0], flush=True)
    sys.exit(1)  # only after a bad end does the supervisor look for what is left


if __name__ == "__main__":
    main()
