"""Sparing the garbage collector the objects of collection, while tests keep the thresholds of a plain run."""

import ctypes
import gc

from outlast._pytest.common.descriptors import private_memory

# Collecting a suite and holding its reports make millions of objects and little garbage. Passes over the older
# ones would cost more for each test the larger the suite is.
_RAISED = (100_000, 100)
_MADV_COLLAPSE = 25


def freeze() -> None:
    """Have the collector skip every object so far, so that it neither walks them nor copies them in a fork."""
    gc.freeze()


def use_huge_pages() -> None:
    """Move the heap to huge pages, since a fork and its exit take time for each entry of the page tables."""
    # One entry of a page table then covers 2 MiB. Kernels before 6.1 refuse, which costs only speed.
    for start, end, _ in private_memory():
        ctypes.CDLL(None).madvise(ctypes.c_size_t(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


class RaisedThresholds:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        if self._usual[0]:  # or else it is switched off
            gc.set_threshold(*_RAISED)

    def restore(self) -> None:
        """Put the usual thresholds back, but keep any that the suite has set."""
        thresholds = zip(gc.get_threshold(), _RAISED, self._usual, strict=False)
        gc.set_threshold(*(usual if now == raised else now for now, raised, usual in thresholds))
