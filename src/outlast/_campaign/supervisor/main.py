"""The command supervisor: it runs one command at a time for the runner, and leaves nothing behind.

It is a child subreaper, so whatever a command starts stays below it, however that detaches. It enforces the
timeout itself, and ends everything when its socket closes, which even SIGKILL of the runner does.

Requests and replies are marshalled tuples. This file imports little: there is one supervisor for each slot.
"""

import contextlib
import fcntl
import importlib
import marshal
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import psutil

from outlast._campaign.logs import Cap
from outlast._campaign.supervisor.output import Log
from outlast._system import framing, processes
from outlast._system.group_guard import GroupGuard
from outlast._system.reaper import Reaper, reap

# The outcome, the reason for a failure, the exit status, seconds, seconds of CPU, and bytes of memory at the peak.
Ended = tuple[str, str | None, int | None, float | None, float | None, int | None]

MARK = "OUTLAST_OUTPUT"  # each attempt has a value of its own
CANCEL = ("cancel",)

_LONGEST_WAIT = 86400.0  # `select` refuses absurd timeouts


def pack(message: Any) -> bytes:
    return framing.frame(marshal.dumps(message))


class Supervisor:
    def __init__(self, runner: int, socket: int) -> None:
        self._runner = runner
        self._socket = os.dup(socket)  # to a number that is low enough for `select`
        os.close(socket)
        self._environment = dict(os.environ)
        self._reaper = Reaper()
        # In turns, since a setup, a run and a teardown may overlap.
        self._guards = [GroupGuard() for _ in range(3)]
        self._logs: list[Log] = []
        # By which the command's orphans are known, where they cannot be adopted.
        self._mark: str | None = None
        self._is_starting = self._must_leave = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._leave_when_guarded)
        for number in (signal.SIGQUIT, signal.SIGTSTP):
            signal.signal(number, signal.SIG_DFL)  # whoever started the runner may have ignored them
        # SIGCONT wakes even a supervisor that somebody has stopped.
        signal.signal(signal.SIGCONT, self._leave_if_orphaned)
        processes.signal_on_parent_death(signal.SIGCONT)
        # The socket's end has done that so far, but would at every request too.
        fcntl.fcntl(self._socket, fcntl.F_SETFL, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # commands inherit the mask

    def serve(self) -> NoReturn:
        try:
            while True:
                kind, *arguments = self._receive()
                if (kind,) == CANCEL:  # it crossed the reply
                    continue
                try:
                    reply = pack((None, getattr(self, kind)(*arguments)))
                except OSError as error:
                    reply = pack(((error.errno, error.strerror, str(error.filename)), None))
                with contextlib.suppress(ConnectionError):
                    while reply:
                        reply = reply[os.write(self._socket, reply) :]
        except Exception:
            sys.excepthook(*sys.exc_info())
        self._leave()

    # Requests

    def run(
        self,
        setup: Sequence[str],
        argv: Sequence[str],
        teardown: Sequence[str],
        env: dict[str, str],
        workdir: str,
        log: str,
        setup_log: str | None,
        timeout: float | None,
        cap: tuple[int, Sequence[str], Sequence[str]] | None,
    ) -> tuple[str, Ended, list[str]]:
        """Returns `setup` or `teardown` if that is what failed, how it ended, and what would not die."""
        self._mark = None if self._reaper.adopts else env.get(MARK)
        place = self._environment | env, workdir, timeout
        with contextlib.ExitStack() as opened:
            output = aside = self._open(opened, log, cap and Cap(*cap))
            if setup_log:
                aside = self._open(opened, setup_log, cap and Cap(cap[0]))
            part, ended = "setup", self._command(setup, aside, *place) if setup else None
            if ended is None or ended[0] == "passed":
                part, ended = "", self._command(argv, output, *place)
            if teardown and ended[0] != "cancelled":
                if ended[0] == "timeout":
                    self._end_the_rest()
                after = self._command(teardown, aside, *place)
                if ended[0] == "passed" and after[0] != "passed":
                    part, ended = "teardown", after
            return part, ended, self._end_the_rest()

    def capture(
        self, argv: Sequence[str], env: dict[str, str], workdir: str, timeout: float | None
    ) -> tuple[int | None, str, str]:
        import tempfile

        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                os.chdir(workdir)
                start = time.monotonic()
                pid = self._start(argv, env=env, stdout=stdout, stderr=stderr)
            except OSError as error:
                return 127, "", f"{error.filename}: {error.strerror}"
            _, code, _, _ = self._wait(pid, start, timeout)
            self._end_the_rest()
            stdout.seek(0)
            stderr.seek(0)
            said = stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace")
        return None if code is None or code < 0 else code, *said

    def call(self, module: str, function: str, arguments: Sequence[Any]) -> Any:
        return getattr(importlib.import_module(module), function)(*arguments)

    # Waiting

    def _open(self, opened: contextlib.ExitStack, path: str, cap: Cap | None) -> int:
        self._logs.append(log := Log(path, cap))
        opened.callback(log.close)
        opened.callback(self._logs.remove, log)
        return log.sink

    def _command(
        self, argv: Sequence[str], output: int, env: dict[str, str], workdir: str, timeout: float | None
    ) -> Ended:
        try:
            os.chdir(workdir)
            start = time.monotonic()
            pid = self._start(argv, env=env, stdout=output, stderr=output)
        except OSError as error:
            return "failed", f"could not start: {error.filename}: {error.strerror}", None, None, None, None
        outcome, code, seconds, used = self._wait(pid, start, timeout)
        reason = f"{'killed by ' * (code < 0)}{processes.describe_exit(code)}" if code else None
        if used is None:
            return outcome, reason, code, seconds, None, None
        return outcome, reason, code, seconds, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024

    def _start(self, argv: Sequence[str], **popen: Any) -> int:
        self._is_starting = True
        try:
            pid = processes.start_session(argv, **popen)
            self._guards.append(self._guards.pop(0))
            self._guards[-1].watch(pid)
            return pid
        finally:
            self._is_starting = False
            if self._must_leave:
                self._leave()

    def _wait(
        self, pid: int, start: float, timeout: float | None
    ) -> tuple[str, int | None, float, resource.struct_rusage | None]:
        """`start` is from before the spawn: on a busy machine the command may be over when that returns."""
        while True:
            left = min(start + timeout - time.monotonic(), _LONGEST_WAIT) if timeout else None
            silent = {log.fileno(): log for log in self._logs if not log.is_followed}
            ready, _, _ = select.select(
                [self._reaper.fileno(), self._socket, *silent], [], [], left and max(left, 0)
            )
            seconds = time.monotonic() - start
            if self._reaper.fileno() in ready:
                os.read(self._reaper.fileno(), 1 << 16)
            # Not through the reaper, which keeps only exit statuses.
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                if child[0] == pid:
                    code = os.waitstatus_to_exitcode(child[1])
                    return "failed" if code else "passed", code, time.monotonic() - start, child[2]
            for descriptor in silent.keys() & ready:
                silent[descriptor].follow()
            if self._socket in ready:
                self._receive()
                return "cancelled", None, seconds, None
            if timeout and seconds >= timeout:
                return "timeout", None, seconds, None

    def _receive(self) -> Any:
        return marshal.loads(self._read(framing.body_size(self._read(framing.HEADER))))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                data += os.read(self._socket, size - len(data)) or self._leave()
            except ConnectionError:
                self._leave()
        return data

    def _leave_if_orphaned(self, *_: object) -> None:
        if os.getppid() != self._runner:
            self._leave_when_guarded()

    def _leave_when_guarded(self, *_: object) -> None:
        """Leaving may take seconds, and a SIGKILL meanwhile would orphan a command that has no guard yet."""
        self._must_leave = True
        if not self._is_starting:
            self._leave()

    def _leave(self) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._end_the_rest()
        finally:
            os._exit(0)

    def _end_the_rest(self) -> list[str]:
        """Returns the processes that would not die."""
        survivors: list[psutil.Process] = []
        for log in self._logs if self._mark or reap().children_left else ():
            log.follow()
        if mark := self._mark:
            survivors = processes.end(lambda: processes.marked(MARK, [mark]))
        # A listing can miss a process that forks and exits meanwhile, but the kernel knows if children are left.
        for grace in (processes.GRACE, 0, 0, 0):
            if survivors or not reap().children_left:
                break
            survivors = processes.end_descendants(grace)
        for guard in () if self._reaper.adopts else self._guards:
            guard.signal_now()
        return [processes.describe(process) for process in survivors]


if __name__ == "__main__":
    Supervisor(*map(int, sys.argv[1:])).serve()
