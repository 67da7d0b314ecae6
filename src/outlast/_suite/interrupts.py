"""Signals to the main process while workers run. Handlers only take note; the controller acts."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self._resumed = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    self._previous[number] = signal.signal(number, self._take_note)
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        """Also in the template, so that tests find the handlers that a plain run has."""
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def take_resumed(self) -> bool:
        resumed, self._resumed = self._resumed, False
        return resumed

    def _take_note(self, number: int, _: object) -> None:
        if number == signal.SIGCONT:
            self._resumed = True
        else:
            self.received.append(signal.Signals(number))
