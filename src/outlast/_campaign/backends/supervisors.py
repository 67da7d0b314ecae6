"""The runner's side of its keepers. Every process that the runner starts is below one of them."""

import asyncio
import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from outlast._campaign.backends.interface import Output
from outlast._campaign.supervisor import main as keeper
from outlast._system import processes
from outlast._system.errors import CampaignError

R = TypeVar("R")

_CHORES_AT_ONCE = 6
_ATTEMPTS_AT_A_CHORE = 5


class KeeperDied(Exception):
    """Somebody killed a keeper. What it was running has been ended."""


@dataclass(eq=False, slots=True)
class _Line:
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    reaped: asyncio.Event


class Keepers:
    """Keepers are started as needed and then reused. They share the open file `lock` until they leave."""

    def __init__(self, home: str, lock: int) -> None:
        self._home = home
        self._lock = lock
        self._idle: list[_Line] = []
        self._busy: dict[str, _Line | None] = {}  # by token; None while its keeper starts
        self._alive: dict[int, asyncio.Event] = {}
        self._spawning = threading.Lock()
        self._chores = asyncio.Semaphore(_CHORES_AT_ONCE)
        # If a keeper is killed, its commands fall to the runner rather than to init.
        processes.adopt_orphans()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    async def run(self, token: str, *arguments: Any) -> tuple[str, Any, float | None, list[str]]:
        """See `Keeper.run`."""
        self._busy[token] = None
        line = await self._take()
        if token not in self._busy:
            self._idle.append(line)
            return "cancelled", None, None, []
        self._busy[token] = line
        try:
            return await self._ask(line, ("run", *arguments))  # type: ignore[no-any-return]
        finally:
            self._busy.pop(token, None)

    def cancel(self, token: str) -> None:
        if line := self._busy.pop(token, None):
            line.writer.write(keeper.frame(keeper.CANCEL))

    async def capture(self, argv: Sequence[str], *, env: Mapping[str, str], timeout: float | None) -> Output:
        try:
            request = ("capture", list(argv), dict(env), self._home, timeout)
            return Output(*await self._ask(await self._take(), request))
        except KeeperDied:
            return Output(None, "", f"{argv[0]} was killed")

    async def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """Do slow work where it neither holds up the loop nor outlasts a stop. It may be done twice."""
        request = ("call", function.__module__, function.__name__, arguments)
        async with self._chores:
            for _ in range(_ATTEMPTS_AT_A_CHORE):
                with contextlib.suppress(KeeperDied):
                    return await self._ask(await self._take(), request)  # type: ignore[no-any-return]
        raise CampaignError(f"outlast's helper processes keep dying in {function.__name__}({arguments[0]})")

    async def close(self) -> None:
        for line in self._idle:
            line.writer.close()
        for pid in self._alive:
            os.kill(pid, signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(processes.GRACE + 1.5):
                for reaped in list(self._alive.values()):
                    await reaped.wait()
        if self._reap():
            processes.end_descendants(grace=0)

    async def _take(self) -> _Line:
        while self._idle:
            if not (line := self._idle.pop()).reaped.is_set() and not line.reader.at_eof():
                return line
            line.writer.close()
        ours, theirs = socket.socketpair()
        reaped = asyncio.Event()
        # While Python starts, it would print a traceback for a SIGINT, or lose it.
        with theirs, self._spawning, processes.blocking([signal.SIGINT]):
            pid = processes.start_session(
                [sys.executable, "-P", "-m", keeper.__name__, str(os.getpid()), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), self._lock),
            )
            self._alive[pid] = reaped
        return _Line(pid, *await asyncio.open_unix_connection(sock=ours), reaped)

    async def _ask(self, line: _Line, request: tuple[Any, ...]) -> Any:
        try:
            line.writer.write(keeper.frame(request))
            size = int.from_bytes(await line.reader.readexactly(keeper.HEADER))
            error, result = marshal.loads(await line.reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            line.writer.close()
            await line.reaped.wait()
            await asyncio.to_thread(processes.end, self._strays, 0)
            raise KeeperDied from None
        except asyncio.CancelledError:
            line.writer.close()
            if line.pid in self._alive:
                os.kill(line.pid, signal.SIGTERM)
            raise
        self._idle.append(line)
        if error:
            raise OSError(*error)
        return result

    def _strays(self) -> list[psutil.Process]:
        with self._spawning:
            orphans = [child for child in psutil.Process().children() if child.pid not in self._alive]
        below = [process for orphan in orphans for process in processes.descendants(orphan.pid)]
        return [*filter(processes.is_alive, orphans), *below]

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        try:
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = changed
                if os.WIFSTOPPED(status):
                    os.kill(pid, signal.SIGCONT)  # a stopped keeper would enforce no timeout
                elif reaped := self._alive.pop(pid, None):
                    reaped.set()
        except ChildProcessError:
            return False
        return True
