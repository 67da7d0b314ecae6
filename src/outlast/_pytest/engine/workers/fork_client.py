"""The main process's end of the fork server."""

import _socket
import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from outlast._pytest.common.forking import fork, kill
from outlast._pytest.common.output import flush_streams
from outlast._pytest.ipc import pickling
from outlast._pytest.ipc.messages import Exited, Forked, Preloaded, WorkerSpec
from outlast._system import processes
from outlast._system.processes import STOP_SIGNALS
from outlast._system.unpatched import real

_NOT_FOR_THE_SERVER = {*STOP_SIGNALS, signal.SIGQUIT}


class ForkServerDied(Exception):
    pass


class ForkClient:
    def __init__(self, serve: Callable[[_socket.socket, set[Any]], object], outlives_us: bool = True) -> None:
        """Starts the server, in which `serve` is called with its socket and the signal mask for workers."""
        self.socket, theirs = real.socketpair()
        self.socket.setblocking(True)  # whatever default timeout the suite has set
        theirs.setblocking(True)
        self._inbox = pickling.Inbox()

        def become_server() -> None:
            self.socket.close()
            serve(theirs, mask)

        flush_streams()
        with contextlib.closing(theirs), processes.blocking(_NOT_FOR_THE_SERVER) as mask:
            self.pid = fork(become_server, outlives_us)
        self.process = psutil.Process(self.pid)

    def start_worker(self, spec: WorkerSpec) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` finds out too
            self.socket.sendall(pickling.frame(spec))

    def receive(self) -> Iterator[Forked | Exited | Preloaded]:
        with contextlib.suppress(ConnectionError):
            if data := self.socket.recv(1 << 16):
                return self._inbox.feed(data)
        raise ForkServerDied

    def wake(self) -> None:
        """Continue the server, in case somebody has stopped it. Nothing goes on without it."""
        os.kill(self.pid, signal.SIGCONT)

    def close(self) -> None:
        """Kill the server. Whatever is still below it lives on."""
        kill(self.process)
        self.socket.close()
