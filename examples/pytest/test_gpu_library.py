"""Three troubles of a GPU library's suite, on a pretend device. Plain pytest does not get to the end of it."""

import ctypes
import fcntl
import time

import pytest

context = {"poisoned": False}


def launch(kernel):
    """As with CUDA, one illegal access makes every later call in the process fail."""
    context["poisoned"] |= kernel == "out of bounds"
    if context["poisoned"]:
        raise RuntimeError("an illegal memory access was encountered")


@pytest.mark.parametrize("model", ["decoder", "encoder"])
def test_fills_the_device(model, request):
    """Either fits alone. When they overlap, the second finds no memory."""
    with request.path.open() as memory:  # a lock on this file stands for the device's memory
        try:
            fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MemoryError("out of device memory") from None
        time.sleep(1)


def test_poisons_its_process():
    launch("out of bounds")


@pytest.mark.parametrize("size", range(20))
def test_good_kernel(size):
    launch("matmul")


def test_crashes():
    ctypes.string_at(0)
