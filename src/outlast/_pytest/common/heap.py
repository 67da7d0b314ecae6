"""Sparing the garbage collector the objects of collection, while tests keep the thresholds of a plain run."""

import gc

# Collecting a suite and holding its reports make millions of objects and little garbage. Passes over the older
# ones would cost more for each test the larger the suite is.
_RAISED = (100_000, 100)


def freeze() -> None:
    """The collector then skips all that exists so far: it neither walks it nor copies its pages in a fork."""
    gc.freeze()


class RaisedThresholds:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        if self._usual[0]:  # or else it is switched off
            gc.set_threshold(*_RAISED)

    def restore(self) -> None:
        """A threshold that the suite has set stays."""
        thresholds = zip(gc.get_threshold(), _RAISED, self._usual, strict=False)
        gc.set_threshold(*(usual if now == raised else now for now, raised, usual in thresholds))
