"""The process that an engine starts on a machine. It starts the agent, and passes its messages on.

The agent may be busy for minutes, and can have no thread if it is to fork. So it is this process that keeps the
heartbeat, keeps the agent's prints out of the stream, and ends everything below it when the relay goes or falls silent.
"""

import codecs
import json
import os
import socket
import subprocess
import sys
import tty

import outlast
from outlast._remote import heartbeat, wire
from outlast._remote.connection import Says
from outlast._remote.wire import Kind
from outlast._system import framing, processes, reaper

GRACE = 2.0  # seconds from SIGTERM to SIGKILL
_TIME_TO_START = 300.0  # the relay answers a hello at once, and then says what its limit is


class Supervisor:
    def __init__(self) -> None:
        self._loop, self._reaper = heartbeat.Loop(), reaper.Reaper()
        self._reader, self._relay = wire.Reader(), wire.Writer(1)
        self._socket, self._theirs = socket.socketpair()
        self._agent, self._frames = wire.Outbox(self._socket.fileno()), framing.FrameReader()
        self._output, self._their_output = os.pipe()
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._from_agent = [self._output, self._socket.fileno()]
        for descriptor in (0, self._output):
            os.set_blocking(descriptor, False)
        self._pid: int | None = None
        self._lost_after = _TIME_TO_START
        self._heard = self._beaten = 0.0
        self._agent_is_busy = True

    def run(self) -> int:
        name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._relay.send(Kind.HELLO, wire.to_json([outlast.__version__, name]))
        try:
            code = self._serve()
            well, how = code == 0, f"its agent ended with {processes.describe_exit(code)}"
        except (wire.Garbled, OSError) as error:
            well, how = False, str(error)
        self._relay.send(Kind.EXIT, wire.to_json([well, how]))
        self._relay.flush()
        self._socket.close()
        if not well:  # or else what is left is there on purpose
            processes.end_descendants(GRACE)
            reaper.reap()
        give_up = self._loop.now + self._lost_after
        while self._relay.unsent and self._loop.now < give_up and not self._loop.signal:
            self._loop.wait([], [self._relay], 0.01)
        return int(not well)

    def _serve(self) -> int:
        """Passes messages both ways until the agent ends, and returns its exit status."""
        loop = self._loop
        while True:
            listening = self._from_agent if len(self._relay.unsent) < heartbeat.MOST_UNSENT else []
            interval = heartbeat.interval(self._lost_after)
            ready = loop.wait([0, self._reaper.fileno(), *listening], [self._relay, self._agent], interval)
            # First, since whatever else the signal has hit here is nobody's result.
            if loop.signal:
                raise ConnectionError(f"it got {loop.signal.name}")
            if 0 in ready:
                self._hear_relay()
            for descriptor in [each for each in listening if each in ready]:
                self._hear_agent(descriptor)
            if self._reaper.fileno() in ready and self._pid in (codes := self._reaper.reap().codes):
                for descriptor in list(self._from_agent):
                    self._hear_agent(descriptor)
                return codes[self._pid]
            if loop.now - self._heard > self._lost_after:
                raise ConnectionError("it heard nothing from the main process for too long")
            if self._agent_is_busy and loop.now - self._beaten >= interval:
                self._beat()

    def _beat(self) -> None:
        self._beaten = self._loop.now
        self._relay.send(Kind.HEARTBEAT)

    def _hear_relay(self) -> None:
        if (data := wire.read(0)) is None:
            hint = "; the prefix must pass it on, as `docker exec -i` does" if self._pid is None else ""
            raise ConnectionError(f"its standard input was closed{hint}")
        self._heard = self._loop.now
        for kind, payload in self._reader.feed(data):
            if kind is Kind.START:
                self._start(**json.loads(payload))
            elif kind is Kind.MESSAGE:
                self._agent.unsent += framing.frame(payload)

    def _start(
        self, arguments: list[str], folder: str, environment: dict[str, str], lost_after: float
    ) -> None:
        self._lost_after = lost_after
        channel, folder = self._theirs.fileno(), os.path.expanduser(folder)  # noqa: PTH111
        if not os.path.isdir(folder):  # noqa: PTH112
            raise NotADirectoryError(f"it has no folder {folder}")
        with processes.preparing(processes.exit_with_us()) as prepare:
            self._pid = processes.start_session(
                [sys.executable, *arguments, str(channel), str(heartbeat.interval(lost_after))],
                cwd=folder,
                env=os.environ | {"PWD": folder} | environment,
                stdin=subprocess.DEVNULL,
                stdout=self._their_output,
                stderr=subprocess.STDOUT,
                pass_fds=[channel],
                preexec_fn=prepare,
            )
        self._theirs.close()
        os.close(self._their_output)

    def _hear_agent(self, descriptor: int) -> None:
        if (data := wire.read(descriptor)) is None:
            self._from_agent.remove(descriptor)
        elif descriptor == self._output:
            self._relay.send(Kind.OUTPUT, wire.to_json(self._decode(data)))
        else:
            for body in self._frames.feed(data):
                if body[0] == Says.MESSAGE:
                    self._relay.send(Kind.MESSAGE, body[1:])
                else:
                    self._agent_is_busy = body[0] == Says.BUSY
                    self._beat()


def main() -> int:
    if os.isatty(0):  # as under `docker exec -t`, where a line would be echoed and cut short
        tty.setraw(0)
    return Supervisor().run()


if __name__ == "__main__":
    sys.exit(main())
