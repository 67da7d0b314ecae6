"""Measuring how long something has been waited for, without the time for which this process was stopped."""

import time


class Laps:
    """For a loop that comes round regularly. A longer lap means Ctrl-Z or a suspended machine."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    def take(self, longest: float = 1.0) -> float:
        """The seconds since the last call, up to `longest`."""
        began, self._began = self._began, time.monotonic()
        return min(self._began - began, longest)
