"""Parting a worker from what it shares with the main process."""

import faulthandler
import os
import sys
from pathlib import Path
from typing import Any

import pytest

from outlast._pytest.compat import internals
from outlast._pytest.ipc.channel import DUMP_STACKS, Scratch
from outlast._pytest.ipc.messages import WorkerSpec


def take_identity(config: Any, spec: WorkerSpec) -> None:
    os.environ.update(spec.environment)
    config.workerinput, config.workeroutput = spec.worker_input, {}


def own_files(config: pytest.Config, scratch: Scratch, spec: WorkerSpec) -> None:
    """Captured output and stack dumps go where the main process can read them after a death."""

    def create(name: str) -> int:
        return os.open(scratch.path(spec.slot, name), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)

    internals.capture_into(config, create, spec.max_output)
    stacks = create("stacks")
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_STACKS, stacks)
    if spec.temp:
        internals.move_base_temp(config, Path(spec.temp))
    if hasattr(sys.stdout, "reconfigure") and getattr(config.option, "capture", "no") != "fd":
        sys.stdout.reconfigure(line_buffering=True)
