"""A signal that comes between a child's fork and its exec."""

import os
import signal
import subprocess

import pytest

from outlast._system import processes


@pytest.mark.parametrize("number", processes.STOP_SIGNALS)
def test_it_ends_the_child_whatever_handler_the_parent_has(number):
    earlier = signal.signal(number, signal.default_int_handler)
    try:
        with processes.preparing(lambda: os.kill(os.getpid(), number)) as prepare:
            child = subprocess.Popen(["true"], preexec_fn=prepare)
    finally:
        signal.signal(number, earlier)
    assert child.wait() == -number
