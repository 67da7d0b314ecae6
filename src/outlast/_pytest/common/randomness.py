"""Giving workers the random numbers that a plain run has: the same after a seed, and otherwise their own.

That holds for the global generators of Python, NumPy and PyTorch. JAX has none, and a GPU's is made in the worker.
"""

import random
import sys
from typing import Any

from outlast._pytest.common import audit

# The system gives 64 bits or more. People choose smaller seeds.
_LEAST_SYSTEM_SEED = 2**32


class Randomness:
    def __init__(self, state: Any = None) -> None:
        """Made before the suite is imported. A worker that collects again passes the main process's `start`."""
        if state:
            random.setstate(state)
        else:
            # This leaves a spare value in the state, which drawing numbers keeps and seeding clears.
            random.setstate((*random.getstate()[:2], random.SystemRandom().gauss()))
        self.start = random.getstate()
        self._seeded_state: Any = None
        self._torch_system_seed: int | None = None
        self._stop_listening = audit.listen("import", self._note_torch_seed)
        self._note_torch_seed()
        if state:
            self._renew_unseeded_libraries()  # preloaded ones, before the suite draws from them at import

    def _note_torch_seed(self, *_: object) -> None:
        """Remember the seed that PyTorch began with.

        It goes on importing after it has made it, so no seeding is missed.
        """
        if generator := _torch_generator():
            self._stop_listening()
            if generator.initial_seed() >= _LEAST_SYSTEM_SEED:
                self._torch_system_seed = generator.initial_seed()

    def collected(self) -> None:
        self._stop_listening()
        state = random.getstate()
        self._seeded_state = state if state[2] != self.start[2] else None

    def enter_worker(self) -> None:
        if self._seeded_state:
            random.setstate(self._seeded_state)
        else:
            random.seed()
        self._renew_unseeded_libraries()

    def _renew_unseeded_libraries(self) -> None:
        numpy: Any = sys.modules.get("numpy.random")
        # Its generator has a seed sequence only until someone seeds it.
        bits = numpy.get_bit_generator() if hasattr(numpy, "get_bit_generator") else None
        entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
        if isinstance(entropy, int) and entropy >= _LEAST_SYSTEM_SEED:
            numpy.set_bit_generator(type(bits)())
        generator = _torch_generator()
        if generator and generator.initial_seed() == self._torch_system_seed:
            self._torch_system_seed = generator.seed()


def _torch_generator() -> Any:
    generator = getattr(sys.modules.get("torch._C"), "default_generator", None)
    # A suite may have put a mock in PyTorch's place.
    return generator if type(generator).__module__ == "torch._C" else None
