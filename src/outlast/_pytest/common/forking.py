"""Forking a process that is in the midst of pytest, and telling whether its other threads matter."""

import contextlib
import os
import signal
import traceback
import warnings
from collections.abc import Callable

import psutil

from outlast._pytest.common.output import flush_streams
from outlast._system import processes
from outlast._system.unpatched import kernel_text, real


def fork(child: Callable[[], object], outlives_us: bool = False) -> int:
    """Call `child` in a fork, and return its pid. It neither unwinds into pytest nor runs inherited exit handlers."""
    exit_with_us = processes.exit_with_us()
    # Python and JAX warn of threads at every fork. We look at the threads ourselves, and say more.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pid = real.fork()
    if pid:
        return pid
    leave, code = os._exit, 1
    try:
        if outlives_us:
            processes.continue_on_parent_death()
        else:
            exit_with_us()
        child()
        code = 0
    except Exception:
        traceback.print_exc()
        flush_streams()
    finally:
        leave(code)


def kill(child: psutil.Process) -> None:
    """Kill a fork and wait for it, unless the suite has reaped it. Whatever is below it lives on."""
    processes.send([child], signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        if child.is_running():  # or else its pid may be another child's
            real.waitpid(child.pid, 0)


class OtherThreads:
    """The threads that there are besides the main one. A fork would lack them."""

    def __init__(self) -> None:
        self._at_first = (
            _times_run(real.listdir("/proc/self/task")) if real.access("/proc/self/schedstat", 0) else None
        )

    def are_untouched(self) -> bool:
        """Whether each is still there and has not run since, so that nothing has depended on it."""
        return self._at_first is not None and _times_run(list(self._at_first)) == self._at_first


def _times_run(threads: list[str]) -> dict[str, str]:
    return {
        each: kernel_text(f"/proc/self/task/{each}/schedstat") for each in set(threads) - {str(real.getpid())}
    }
