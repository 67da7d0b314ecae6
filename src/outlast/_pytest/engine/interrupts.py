"""Signals to the main process while workers run. Handlers only take note; the controller acts."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from outlast._system.processes import STOP_SIGNALS


class Interrupts:
    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self._resumed = self._raising = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (*STOP_SIGNALS, signal.SIGCONT):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    self._previous[number] = signal.signal(number, self._take_note)
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        """Put the earlier handlers back. The fork server does too, so that tests find those that a plain run has."""
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        """Have signals raise KeyboardInterrupt, while the suite's own code runs here and no controller gets to act."""
        self._raising = True
        try:
            yield
        finally:
            self._raising = False

    def take_resumed(self) -> bool:
        resumed, self._resumed = self._resumed, False
        return resumed

    def _take_note(self, number: int, _: object) -> None:
        if number == signal.SIGCONT:
            self._resumed = True
        else:
            self.received.append(signal.Signals(number))
            if self._raising:
                raise KeyboardInterrupt
