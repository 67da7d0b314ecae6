"""Calming the garbage collector in the main process, while tests keep the thresholds of a plain run."""

import gc

# Collecting a suite and holding its reports make millions of objects and little garbage. Passes over the older
# ones would cost more for each test the larger the suite is.
_CALM = (100_000, 100)


class CalmCollector:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        if self._usual[0]:  # or else it is switched off
            gc.set_threshold(*_CALM)

    def restore(self) -> None:
        """A threshold that the suite has set stays."""
        thresholds = zip(gc.get_threshold(), _CALM, self._usual, strict=False)
        gc.set_threshold(*(usual if now == calm else now for now, calm, usual in thresholds))
