"""The process between the caller and the engines. Its standard input is a socket to the caller.

It keeps the heartbeats while the caller is busy or suspended, and it outlives a caller that is killed, to end the
engines. Each engine has a session of its own, so Ctrl-C does not cut the lines that results come back on, and ssh
cannot prompt.
"""

import contextlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

import outlast
from outlast._remote import engines, heartbeat, wire
from outlast._remote.client import Answered, End, Ended, Printed, Start
from outlast._remote.wire import Kind
from outlast._system import framing, processes
from outlast._system.group_guard import GroupGuard
from outlast._system.quantities import format_duration

_TIME_TO_LEAVE = 3.0  # for an engine whose input has been closed; more than a supervisor's grace
_GRACE = 1.0
_KEPT = 4000  # characters of what an engine says
# By default sshd turns logins away once 10 are in progress, and all hosts may be behind one jump host.
_LOGINS_AT_ONCE = 8
_SLOW_LOGIN = 2.0  # seconds after which a login stops counting, so that dead hosts hold up no others
_MOST_LOGIN_TRIES = 6


class Link:
    """One engine, and the stream through it."""

    def __init__(
        self, engine: engines.Engine, agent: bytes, tell: Callable[[object], None], loop: heartbeat.Loop
    ) -> None:
        with processes.preparing(processes.exit_with_us(signal.SIGTERM)) as prepare:
            self._engine = subprocess.Popen(
                engine.command,
                env={
                    name: value
                    for name, value in {**os.environ, **engine.environment}.items()
                    if value is not None
                },
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=prepare,
            )
        assert self._engine.stdin and self._engine.stdout and self._engine.stderr
        # A stopped engine would not see the SIGTERM at this process's death.
        self._guard = GroupGuard(signal.SIGCONT)
        self._guard.watch(self._engine.pid)
        self._process = psutil.Process(self._engine.pid)
        self._stdin, self._stdout, self._stderr = self._engine.stdin, self._engine.stdout, self._engine.stderr
        self.readers = [self._stdout.fileno(), self._stderr.fileno()]
        for descriptor in self.readers:
            os.set_blocking(descriptor, False)
        self.writer, self._reader = wire.Writer(self._stdin.fileno()), wire.Reader()
        self.writer.send(Kind.START, agent)
        self.greeted = False  # nothing is written before: a login script might read it
        self.heard = self._beaten = self._seen = 0.0
        self.leave_by: float | None = None
        self._tell, self._loop, self._program = tell, loop, engine.command[0]
        self._remarks = ""
        self._told_of_end = False
        self._termination: processes.Termination | None = None

    def hear(self, descriptor: int) -> None:
        if (data := wire.read(descriptor)) is None:
            self.readers.remove(descriptor)
            if descriptor == self._stdout.fileno():
                self._let_go(_GRACE)
        elif descriptor == self._stderr.fileno():
            self._note(data)
        elif not self._told_of_end:
            try:
                for kind, payload in self._reader.feed(data):
                    if not self._told_of_end:
                        self._take(kind, payload)
            except (wire.Garbled, ValueError, TypeError, RecursionError) as error:
                self.end(str(error))
            if self._reader.in_a_line:
                self.heard = self._loop.now

    def _take(self, kind: Kind, payload: bytes) -> None:
        if kind is Kind.CHATTER:
            self._note(payload + b"\n")
            return
        self.heard = self._loop.now
        if kind is Kind.MESSAGE:
            self._tell(payload)
        elif kind is Kind.OUTPUT:
            self._tell(Printed(str(json.loads(payload)), by_engine=False))
        elif kind is Kind.EXIT:
            well, how = json.loads(payload)
            self.end(str(how), well is True)
        elif kind is Kind.HELLO:
            version, name = json.loads(payload)
            self.greeted, self._remarks = True, ""
            if version != outlast.__version__:
                self.end(
                    f"it has outlast {version!s:.50}, not {outlast.__version__}; install the same on each"
                )
            else:
                self._tell(Answered(str(name)))

    def _note(self, data: bytes) -> None:
        text = data[-_KEPT:].decode(errors="replace")
        self._remarks = (self._remarks + text)[-_KEPT:]
        if not self.greeted and text.strip():
            self._tell(Printed(text, by_engine=True))

    def end(self, why: str, well: bool = False, wait: float = _TIME_TO_LEAVE) -> None:
        if not self._told_of_end:
            self._told_of_end = True
            self._note(wire.read(self._stderr.fileno()) or b"")
            self._tell(Ended(well, f"{why}\n{self._remarks}".strip()))
        self._let_go(wait if self.greeted else 0)

    def _let_go(self, wait: float) -> None:
        """Closes the engine's input, which tells the supervisor to go. The engine has `wait` seconds to follow."""
        if self.leave_by is None:
            self.leave_by = self._loop.now + wait
            self.writer.unsent.clear()
            self._stdin.close()

    def watch(self, lost_after: float) -> bool:
        """Keeps the heartbeat, and ends an engine that is overdue. Returns whether the engine has gone."""
        now = self._loop.now
        if self.greeted and self.leave_by is None:
            if now - self.heard > lost_after:
                self.end(f"it was silent for {format_duration(lost_after)}", wait=0)
            elif now - self._beaten >= heartbeat.interval(lost_after):
                self._beaten = now
                self.writer.send(Kind.HEARTBEAT)
        if self._termination:
            if not (self._termination.poll() or self._termination.given_up):
                return False
        elif self.leave_by is None and now - self._seen < 1:
            return False  # an end nearly always shows sooner, as the end of its output
        elif processes.is_alive(self._process):
            self._seen = now
            if self.leave_by is not None and now >= self.leave_by:
                self._termination = processes.Termination(
                    lambda: processes.with_descendants([self._process]), _GRACE
                )
            return False
        self._clear_up()
        return True

    def _clear_up(self) -> None:
        # The engine is not yet reaped, so its group's id is still ours. What has left the group, as the master of
        # ssh's ControlPersist does, may serve others.
        with contextlib.suppress(OSError):
            os.killpg(self._engine.pid, signal.SIGKILL)
        for descriptor in list(self.readers):
            self.hear(descriptor)
        self.end(f"{self._program} ended with {processes.describe_exit(self._engine.poll() or 0)}")
        self._stdout.close()
        self._stderr.close()
        self._guard.close()


@dataclass
class _Launch:
    """A machine that has not answered yet."""

    order: Start
    messages: list[bytes] = field(default_factory=list)  # kept, since its engine may have to start again
    tries: int = 0
    not_before: float = 0.0
    started: float = 0.0


class Relay:
    def __init__(self, lost_after: float) -> None:
        self._lost_after, self._parent = lost_after, os.getppid()
        self._loop, self._caller, self._frames = heartbeat.Loop(), wire.Outbox(0), framing.FrameReader()
        self._links: dict[int, Link] = {}
        self._launches: dict[int, _Launch] = {}
        self._closing = False

    def run(self) -> None:
        loop, looked = self._loop, 0.0
        while self._links or not self._closing:
            links = list(self._links.values())
            readers = {descriptor: link for link in links for descriptor in link.readers}
            if len(self._caller.unsent) > heartbeat.MOST_UNSENT:
                readers.clear()
                for link in links:
                    link.heard = loop.now
            outboxes = [self._caller, *(link.writer for link in links if link.greeted)]
            leaving = any(link.leave_by is not None for link in links)
            pause = 0.005 if leaving else min(heartbeat.interval(self._lost_after), 0.25)
            ready = loop.wait(readers if self._closing else [*readers, 0], outboxes, pause)
            for descriptor in ready & readers.keys():
                readers[descriptor].hear(descriptor)
            if 0 in ready and not self._closing:
                self._hear_caller()
            # A child that the caller has forked may hold the socket open after the caller's death.
            if loop.signal or os.getppid() != self._parent:
                self._close()
            if loop.now - looked >= pause:
                looked = loop.now
                self._links = {
                    key: link for key, link in self._links.items() if not link.watch(self._lost_after)
                }
            self._start_those_due()

    def _hear_caller(self) -> None:
        if (data := wire.read(0)) is None:
            self._close()
        for machine, order in self._frames.unpack(data or b""):
            if isinstance(order, Start):
                self._launches[machine] = _Launch(order)
            elif isinstance(order, End):
                self._launches.pop(machine, None)
            elif machine in self._launches:
                self._launches[machine].messages.append(order)
            if (link := self._links.get(machine)) and link.leave_by is None:
                if isinstance(order, End):
                    link.end("it was let go")
                else:
                    link.writer.send(Kind.MESSAGE, order)

    def _start_those_due(self) -> None:
        now, launches = self._loop.now, list(self._launches.items())
        logins = sum(
            launch.order.engine.is_ssh and machine in self._links and now - launch.started < _SLOW_LOGIN
            for machine, launch in launches
        )
        for machine, launch in launches:
            is_ssh = launch.order.engine.is_ssh
            if (
                machine not in self._links
                and launch.not_before <= now
                and not (is_ssh and logins >= _LOGINS_AT_ONCE)
            ):
                logins += is_ssh
                self._start(machine, launch)

    def _start(self, machine: int, launch: _Launch) -> None:
        engine, agent = launch.order
        launch.tries, launch.started = launch.tries + 1, self._loop.now

        def tell(news: object) -> None:
            may_try_again = engine.is_ssh and machine in self._launches and launch.tries < _MOST_LOGIN_TRIES
            if isinstance(news, Ended) and may_try_again and engines.was_turned_away(news.why):
                launch.not_before = self._loop.now + random.uniform(0.1, 0.3) * 2**launch.tries
                return
            if isinstance(news, Answered | Ended):
                self._launches.pop(machine, None)
            self._caller.unsent += framing.pack((machine, news))

        try:
            link = Link(engine, wire.to_json(agent | {"lost_after": self._lost_after}), tell, self._loop)
        except OSError as error:
            tell(Ended(False, f"cannot run {engine.command[0]}: {error.strerror}"))
            return
        self._links[machine] = link
        for message in launch.messages:
            link.writer.send(Kind.MESSAGE, message)

    def _close(self) -> None:
        self._closing = True
        for machine in self._launches.keys() - self._links.keys():
            self._caller.unsent += framing.pack(
                (machine, Ended(False, "outlast's relay process was told to stop"))
            )
        self._launches.clear()
        for link in self._links.values():
            link.end("outlast's relay process was told to stop")


def main() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Five descriptors for each engine. Only when needed, since srun hands the limit on to the agents.
    if (needed := 5 * int(sys.argv[2]) + 20) > soft:
        with contextlib.suppress(ValueError, OSError):  # each engine that cannot start then says why
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    Relay(float(sys.argv[1])).run()


if __name__ == "__main__":
    main()
