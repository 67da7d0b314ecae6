"""The runner's side of its supervisors. Every process that the runner starts is below one of them."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import psutil

from outlast._campaign.backends.interface import Output
from outlast._campaign.supervisor import main as supervisor
from outlast._campaign.supervisor.requests import Call, Cancel, Capture, Ran, Run
from outlast._system import framing, processes
from outlast._system.errors import CampaignError
from outlast._system.group_guard import signal_on_close
from outlast._system.reaper import reap

R = TypeVar("R")

_CALLS_AT_ONCE = 6
_ATTEMPTS_AT_A_CALL = 5


class SupervisorDied(Exception):
    """Somebody killed a supervisor. What it was running has been ended."""


@dataclass(eq=False, slots=True)
class _Child:
    """One supervisor, and the socket to it."""

    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    reaped: asyncio.Event


class Supervisors:
    """Supervisors are started as needed and then reused. They share the open files in `locks` until they leave."""

    def __init__(self, home: str, warn: Callable[[str], None], locks: Sequence[int] = ()) -> None:
        self.warn = warn
        self.home = home
        self._locks = locks
        # A command's peak memory starts from its supervisor's, which reading a large log would raise.
        self._idle: dict[bool, list[_Child]] = {True: [], False: []}  # by whether they run commands
        self._busy: dict[str, _Child | None] = {}  # by token; None while its supervisor starts
        self._alive: dict[int, asyncio.Event] = {}
        self._spawning = threading.Lock()
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        # If a supervisor is killed, its commands fall to the runner rather than to init.
        processes.adopt_orphans()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    async def run(self, token: str, request: Run, before: Callable[[int], None]) -> Ran | None:
        """Runs an attempt's commands. Returns None if it was cancelled before they started.

        `before` gets the pid of the supervisor that is about to start them.
        """
        self._busy[token] = None
        child = await self._take(commands=True)
        if token not in self._busy:
            self._idle[True].append(child)
            return None
        self._busy[token] = child
        before(child.pid)
        try:
            return cast(Ran, await self._ask(child, request))
        finally:
            self._busy.pop(token, None)

    def cancel(self, token: str) -> None:
        if child := self._busy.pop(token, None):
            child.writer.write(framing.pack(Cancel()))

    async def capture(self, argv: Sequence[str], *, env: Mapping[str, str], timeout: float | None) -> Output:
        try:
            request = Capture(argv, dict(env), self.home, timeout)
            return Output(*await self._ask(await self._take(), request))
        except SupervisorDied:
            return Output(None, "", f"{argv[0]} was killed")

    async def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """Do slow work where it neither holds up the loop nor outlasts a stop. It may be done twice."""
        request = Call(function, arguments)
        async with self._calls:
            for _ in range(_ATTEMPTS_AT_A_CALL):
                with contextlib.suppress(SupervisorDied):
                    return cast(R, await self._ask(await self._take(), request))
        raise CampaignError(f"outlast's helper processes keep dying in {function.__name__}({arguments[0]})")

    def start_helper(self, start: Callable[[Sequence[int]], int]) -> None:
        with self._spawning:
            self._alive[start(self._locks)] = asyncio.Event()

    async def close(self) -> None:
        for child in (*self._idle[True], *self._idle[False]):
            child.writer.close()
        for pid in self._alive:
            os.kill(pid, signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(processes.GRACE + 1.5):
                for reaped in list(self._alive.values()):
                    await reaped.wait()
        if self._reap():
            processes.end_descendants(grace=0)

    async def _take(self, commands: bool = False) -> _Child:
        while idle := self._idle[commands]:
            if not (child := idle.pop()).reaped.is_set() and not child.reader.at_eof():
                return child
            child.writer.close()
        ours, theirs = socket.socketpair()
        reaped = asyncio.Event()
        # While Python starts, it would print a traceback for a SIGINT, or lose it.
        with theirs, self._spawning, processes.blocking([signal.SIGINT]):
            pid = processes.start_session(
                [sys.executable, "-P", "-m", supervisor.__name__, str(os.getpid()), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *self._locks),
            )
            self._alive[pid] = reaped
            signal_on_close(theirs.fileno(), pid, signal.SIGCONT)  # until it has asked for that itself
        return _Child(pid, *await asyncio.open_unix_connection(sock=ours), reaped)

    async def _ask(self, child: _Child, request: Run | Capture | Call) -> Any:
        try:
            child.writer.write(framing.pack(request))
            size = framing.body_size(await child.reader.readexactly(framing.HEADER))
            reply = pickle.loads(await child.reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            child.writer.close()
            await child.reaped.wait()
            await asyncio.to_thread(processes.end, self._leaked, 0)
            raise SupervisorDied from None
        except asyncio.CancelledError:
            child.writer.close()
            if child.pid in self._alive:
                os.kill(child.pid, signal.SIGTERM)
            raise
        self._idle[isinstance(request, Run)].append(child)
        if isinstance(reply, OSError):
            raise reply
        return reply

    def _leaked(self) -> list[psutil.Process]:
        with self._spawning:
            orphans = [child for child in psutil.Process().children() if child.pid not in self._alive]
        return processes.with_descendants(orphans)

    def _reap(self) -> bool:
        """Collects the children that have ended. Returns whether any child is left."""
        codes, children_left = reap(continue_stopped=True)  # a stopped supervisor would enforce no timeout
        for pid in codes.keys() & self._alive.keys():
            self._alive.pop(pid).set()
        return children_left
