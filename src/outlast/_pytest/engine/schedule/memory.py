"""Noticing that the machine is short of memory."""

import time

from outlast._pytest.engine.events import Events, Notice
from outlast._system import machine
from outlast._system.quantities import format_size

_LOOK_EVERY = 0.25  # seconds
_MOST_KEPT_FREE = 1 << 30


class MemoryPressure:
    def __init__(self, events: Events) -> None:
        self._emit = events.emit
        self._short = self._announced = False
        self._next_look = 0.0

    def is_short(self) -> bool:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_EVERY
            total, available = machine.memory()
            self._short = available < min(total // 20, _MOST_KEPT_FREE) * (1.5 if self._short else 1)
            if self._short and not self._announced:
                self._announced = True
                free = format_size(available)
                self._emit(Notice(f"only {free} of memory is free; one test at a time until there is more"))
        return self._short
