"""Parting a worker from what it shares with the main process. Runs in the template and in workers."""

import atexit
import faulthandler
import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from outlast._pytest.common.output import read_cut
from outlast._pytest.compat import internals
from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.channel import DUMP_STACKS, Scratch

# Objects that write one record of the whole run. Under xdist they are never made in a worker, but a fork has them.
_RECORDERS = (
    "_pytest.cacheprovider",
    "_pytest.junitxml",
    "_pytest.stepwise",
    "_pytest.terminal",
    "pytest_html.",
    "pytest_instafail",
    "pytest_reportlog.",
    "pytest_sugar",
)


def freeze_heap() -> None:
    """The collector then skips all that exists so far: it neither walks it nor copies its pages in a fork."""
    gc.freeze()


def mute_recorders(config: pytest.Config) -> None:
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    live = getattr(config.option, "capture", "no") in ("no", "tee-sys") or internals.logs_are_live(config)
    for plugin in config.pluginmanager.get_plugins():
        if plugin is terminal:
            # Output that shows as it happens needs the test's name before it.
            named = live and terminal.showlongtestinfo
            internals.mute(config, plugin, keep=("pytest_runtest_logstart",) if named else ())
        elif type(plugin).__module__.startswith(_RECORDERS):
            internals.mute(
                config, plugin, keep=("pytest_make_collect_report", "pytest_collection_modifyitems")
            )


def take_identity(config: Any, brief: wire.Brief) -> None:
    os.environ.update(brief.environment)
    config.workerinput, config.workeroutput = brief.worker_input, {}


def own_files(config: pytest.Config, scratch: Scratch, brief: wire.Brief) -> None:
    """Captured output and stack dumps go where the main process can read them after a death."""

    def create(name: str) -> int:
        return os.open(scratch.path(brief.slot, name), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)

    # Under the old descriptors: restarting the capture would close streams that modules bound at import.
    for name, capture in internals.file_captures(config):
        file = create(name)
        os.dup2(file, capture.tmpfile.fileno(), inheritable=False)
        os.close(file)
        capture.snap = functools.partial(_take_output, capture.tmpfile, brief.max_output)
    stacks = create("stacks")
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_STACKS, stacks)
    if brief.temp:
        internals.move_base_temp(config, Path(brief.temp))
    if hasattr(sys.stdout, "reconfigure") and getattr(config.option, "capture", "no") != "fd":
        sys.stdout.reconfigure(line_buffering=True)


def _take_output(file: Any, limit: int) -> str:
    if text := read_cut(file.fileno(), limit):
        file.seek(0)
        file.truncate()
    return text


def forget_exit_handlers() -> None:
    """Those from before the fork are the main process's to run, once."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


run_exit_handlers: Callable[[], None] = atexit._run_exitfuncs
