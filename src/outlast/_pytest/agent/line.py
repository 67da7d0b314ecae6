"""An agent's messages: what waits to be sent, and what has come and waits to be read."""

from collections import deque
from typing import Any, TypeVar

from outlast._pytest.engine.agent_messages import Language
from outlast._pytest.engine.interrupts import Interrupts
from outlast._remote.connection import Closed, Connection
from outlast._system.unpatched import real

T = TypeVar("T")


class Line:
    def __init__(self) -> None:
        self.language, self.interrupts = Language(), Interrupts()
        self.connection = Connection(self.language.codec)
        self.inbox: deque[Any] = deque()
        self._outbox: list[object] = []
        self._held_until = 0.0

    def post(self, message: object) -> None:
        """Queue a message, which leaves with the next `flush` or `listen`."""
        self._outbox.append(message)

    def hold(self, seconds: float) -> None:
        self._held_until = max(self._held_until, real.monotonic() + seconds)

    def flush(self) -> None:
        # A signal here means that the machine is being taken away. What it does to the workers is no test's fault.
        if self.interrupts.received:
            raise Closed(f"it got {self.interrupts.received[0].name}")
        if self._outbox and real.monotonic() >= self._held_until:
            messages, self._outbox = self._outbox, []
            self.connection.send(messages)

    def listen(self, seconds: float) -> None:
        self.flush()
        self.inbox += self.connection.receive(0 if self.inbox else seconds)

    def wait_for(self, *kinds: type[T]) -> T:
        """Wait for a message of one of these kinds, and return it. Other messages stay in the inbox."""
        while True:
            for place, message in enumerate(self.inbox):
                if isinstance(message, kinds):
                    del self.inbox[place]
                    return message
            self.flush()
            self.inbox += self.connection.receive(0.1)

    def go_busy(self) -> None:
        """Send all that has been posted, and tell the other end that work of any length follows."""
        real.sleep(max(self._held_until - real.monotonic(), 0))
        self.flush()
        self.connection.busy()
