"""Parting a worker from what it shares with the main process."""

import contextlib
import faulthandler
import fcntl
import os
import sys
from collections.abc import Mapping
from typing import Any

import pytest

from outlast._pytest.compat import capture
from outlast._pytest.ipc.channel import DUMP_STACKS
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._system.unpatched import real


def take_identity(config: Any, spec: WorkerSpec) -> None:
    os.environ.update(spec.environment)
    config.workerinput, config.workeroutput = spec.worker_input, {}


def own_offsets(offsets: Mapping[int, int]) -> None:
    """Open these files again, under their descriptors: a fork shares the place at which each is read."""
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):  # it may be one that only a parent had the right to open
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (
                os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC
            )
            file = real.open(f"/proc/self/fd/{descriptor}", access)
            real.lseek(file, offset, os.SEEK_SET)
            real.dup2(file, descriptor, os.get_inheritable(descriptor))
            real.close(file)


def own_files(config: pytest.Config, scratch: Scratch, slot: int, max_output: int) -> None:
    """Send captured output and stack dumps to files that the main process can read after a death."""
    capture.keep_in_files(config, lambda name: create(scratch, slot, name), max_output)
    stacks = create(scratch, slot, "stacks")
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_STACKS, stacks)
    if hasattr(sys.stdout, "reconfigure") and getattr(config.option, "capture", "no") != "fd":
        sys.stdout.reconfigure(line_buffering=True)


def create(scratch: Scratch, slot: int, name: str) -> int:
    return real.open(scratch.path(slot, name), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
