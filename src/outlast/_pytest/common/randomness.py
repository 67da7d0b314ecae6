"""Giving workers the random numbers that a plain run has: the same after a seed, and otherwise their own."""

import random
import sys
from typing import Any


class Randomness:
    def __init__(self, state: Any = None) -> None:
        """Made before the suite is imported. A spawned worker passes the main process's `start`."""
        if state:
            random.setstate(state)
        else:
            # This leaves a spare value in the state, which drawing numbers keeps and seeding clears.
            random.setstate((*random.getstate()[:2], random.SystemRandom().gauss()))
        self.start = random.getstate()
        self._seeded: Any = None

    def collected(self) -> None:
        state = random.getstate()
        self._seeded = state if state[2] != self.start[2] else None

    def enter_worker(self) -> None:
        if self._seeded:
            random.setstate(self._seeded)
        else:
            random.seed()
        # A fork copies NumPy's global generator, which has a seed sequence only until someone seeds it.
        numpy = sys.modules.get("numpy.random")
        if (
            numpy
            and hasattr(numpy, "get_bit_generator")
            and getattr(numpy.get_bit_generator(), "seed_seq", None)
        ):
            numpy.seed()
