"""The caller's end: starting agents, and hearing from them."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from outlast._remote import wire
from outlast._remote.data import Codec
from outlast._remote.engines import Engine
from outlast._system import framing, processes
from outlast._system.unpatched import readable, real

# The caller and the relay exchange pairs of a machine's number and one of these. An agent's own messages pass
# through as bytes.


class Start(NamedTuple):
    engine: Engine
    agent: dict[str, object]  # the arguments of `Supervisor._start`


class End(NamedTuple):
    pass


class Answered(NamedTuple):
    """The engine has got as far as outlast on the machine."""

    name: str  # by which the machine knows itself


class Received(NamedTuple):
    message: Any


class Printed(NamedTuple):
    text: str
    by_engine: bool  # before the machine has answered; or else by the agent


class Ended(NamedTuple):
    """The last that is heard of a machine."""

    well: bool
    why: str  # one line, and then what the engine has printed


class Agents:
    """Starts agents on machines, which go by numbers that the caller chooses. None outlives the caller."""

    def __init__(self, codec: Codec, lost_after: float, most: int, keep_open: Sequence[int] = ()) -> None:
        """A machine is lost once it has been silent for `lost_after` seconds. `most` will run at once.

        The descriptors in `keep_open` stay open until every engine has ended, even if the caller is killed.
        """
        self.relay_died = False
        self._codec, self._frames = codec, framing.FrameReader()
        self._live: set[int] = set()
        self._socket, theirs = real.socketpair()
        self._socket.setblocking(True)
        with contextlib.closing(theirs), processes.preparing(processes.continue_on_parent_death) as prepare:
            self._relay = subprocess.Popen(
                [sys.executable, "-P", "-m", "outlast._remote.relay", str(lost_after), str(most)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=keep_open,
                preexec_fn=prepare,
            )
        self.pid = self._relay.pid

    def fileno(self) -> int:
        """A descriptor that is readable when there is something to `receive`."""
        return self._socket.fileno()

    def start(
        self,
        machine: int,
        engine: Engine,
        arguments: Sequence[str],
        folder: str,
        environment: Mapping[str, str],
    ) -> None:
        """Starts an agent through an engine. It is Python with `arguments`, and makes a `Connection`."""
        agent: dict[str, object] = {
            "arguments": arguments,
            "folder": folder,
            "environment": dict(environment),
        }
        self._live.add(machine)
        self._tell_relay(machine, Start(engine, agent))

    def send(self, machine: int, message: object) -> None:
        """Sends to an agent, which need not have answered yet. What is sent to one that has ended is dropped."""
        self._tell_relay(machine, self._codec.encode(message))

    def end(self, machine: int) -> None:
        """Ends a machine's agent and engine. Nothing more is heard of it."""
        self._live.discard(machine)
        self._tell_relay(machine, End())

    def _tell_relay(self, machine: int, message: Start | End | bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` finds out too
            self._socket.sendall(framing.pack((machine, message)))

    def receive(self, seconds: float) -> Iterator[tuple[int, Answered | Received | Printed | Ended]]:
        """Waits for `seconds` at most, and yields what has come, each with its machine."""
        if not readable([self._socket.fileno()], seconds):
            return
        if (data := wire.read(self._socket.fileno())) is None:
            self.relay_died = True
            while self._live:
                yield self._live.pop(), Ended(False, "outlast's relay process has died")
        for machine, event in self._frames.unpack(data or b""):
            if machine not in self._live:
                continue
            if isinstance(event, bytes):
                try:
                    event = Received(self._codec.decode(event))
                except wire.Garbled as error:
                    self.end(machine)
                    event = Ended(False, str(error))
            elif isinstance(event, Ended):
                self._live.remove(machine)
            yield machine, event

    def close(self, wait: bool = True) -> None:
        """End every agent and engine, which takes five seconds at most. Without `wait`, the caller reaps `pid`."""
        if not wait:
            self._relay.returncode = 0  # or `subprocess` would take its exit status
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # somebody has stopped it
            self._relay.wait(10)
