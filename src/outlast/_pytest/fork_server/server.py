"""The template: a copy of the main process, made straight after collection, from which workers are forked.

It also keeps the run's processes: orphans become its children, and it ends them all if the main process dies.
`Template` runs in the main process, `_Keeper` in the template.
"""

import contextlib
import ctypes
import os
import selectors
import shutil
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import psutil

from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.channel import Scratch, drain
from outlast._system import processes

RunWorker = Callable[[wire.Brief], NoReturn]

_NOT_FOR_THE_TEMPLATE = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}


class TemplateDied(Exception):
    pass


class Template:
    def __init__(
        self, scratch: Scratch, prepare: Callable[[], RunWorker], family: list[psutil.Process]
    ) -> None:
        """`prepare` runs once, in the template. `family` is what the suite has started from the main process."""
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)  # whatever default timeout the suite has set
        theirs.setblocking(True)
        self._inbox = wire.Inbox()
        flush_streams()
        with theirs, processes.blocking(_NOT_FOR_THE_TEMPLATE) as mask:
            self.pid = _fork()
            if not self.pid:
                with _never_returning():
                    self.socket.close()
                    _Keeper(theirs, scratch, prepare(), mask).serve(family)
        self._process = psutil.Process(self.pid)

    def hire(self, brief: wire.Brief) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` finds out too
            self.socket.sendall(wire.frame(brief))

    def receive(self) -> Iterator[wire.Hired | wire.Exited]:
        try:
            data = self.socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            raise TemplateDied
        return self._inbox.feed(data)

    @property
    def is_alive(self) -> bool:
        return processes.is_alive(self._process)

    def wake(self) -> None:
        """Somebody may have stopped it, and nothing goes on without it."""
        os.kill(self.pid, signal.SIGCONT)

    def close(self) -> None:
        """Whatever is still below it lives on."""
        processes.send([self._process], signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        self.socket.close()


class _Keeper:
    def __init__(self, main: socket.socket, scratch: Scratch, run_worker: RunWorker, mask: set[Any]) -> None:
        self._main, self._scratch, self._run_worker, self._mask = main, scratch, run_worker, mask
        self._numbers: dict[int, int] = {}  # by pid
        # A group of its own, to outlive a kill of the whole job. Workers go back, for Ctrl-C and Ctrl-Z.
        self._job = os.getpgrp()
        os.setpgid(0, 0)
        processes.adopt_orphans()
        self._child_ended, self._alarm = os.pipe()
        os.set_blocking(self._child_ended, False)
        os.set_blocking(self._alarm, False)
        self._on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._wakeup = signal.set_wakeup_fd(self._alarm, warn_on_full_buffer=False)
        self._selector = selectors.PollSelector()

    def serve(self, family: list[psutil.Process]) -> None:
        self._selector.register(self._main, selectors.EVENT_READ)
        self._selector.register(self._child_ended, selectors.EVENT_READ)
        inbox = wire.Inbox()
        with contextlib.suppress(ConnectionError):
            while True:
                if any(key.fileobj is self._main for key, _ in self._selector.select()):
                    if not (data := self._main.recv(1 << 16)):
                        break
                    for brief in inbox.feed(data):
                        self._hire(brief)
                drain(self._child_ended)
                self._reap()
        family += [child for member in family for child in processes.descendants(member.pid)]
        processes.end(
            lambda: [*processes.descendants(os.getpid()), *filter(processes.is_alive, family)], grace=1
        )
        shutil.rmtree(self._scratch.folder, ignore_errors=True)

    def _hire(self, brief: wire.Brief) -> None:
        try:
            pid = _fork()
        except OSError as error:
            self._main.sendall(wire.frame(wire.Exited(brief.number, 1, f"cannot fork: {error.strerror}")))
            return
        if not pid:
            with _never_returning():
                self._become_worker(brief)
        self._numbers[pid] = brief.number
        self._main.sendall(wire.frame(wire.Hired(brief.number, pid)))

    def _become_worker(self, brief: wire.Brief) -> NoReturn:
        processes.signal_on_parent_death(signal.SIGKILL)
        os.setpgid(0, self._job)
        signal.set_wakeup_fd(self._wakeup)
        signal.signal(signal.SIGCHLD, self._on_child or signal.SIG_DFL)
        self._main.close()
        os.close(self._child_ended)
        os.close(self._alarm)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        self._run_worker(brief)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (number := self._numbers.pop(ended[0], None)) is not None:
                    self._main.sendall(wire.frame(wire.Exited(number, os.waitstatus_to_exitcode(ended[1]))))


def _fork() -> int:
    # Python and JAX warn of threads at every fork. We look at the threads ourselves, and say more.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


@contextlib.contextmanager
def _never_returning() -> Iterator[None]:
    """A child must not unwind into pytest's hooks, nor run the exit handlers that it inherited."""
    leave, code = os._exit, 1
    try:
        yield
        code = 0
    except Exception:
        traceback.print_exc()
        flush_streams()
    finally:
        leave(code)


def flush_streams() -> None:
    """Before a fork, or buffered output would be written twice; before `os._exit`, or it would be lost."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)
