"""The command supervisor: it runs one command at a time for the runner, and leaves nothing behind.

It is a child subreaper, so whatever a command starts stays below it, however that detaches. It enforces the
timeout itself, and ends everything when its socket closes, which even SIGKILL of the runner does.

This file imports little: there is one supervisor for each slot.
"""

import contextlib
import fcntl
import os
import pickle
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
from outlast._campaign.supervisor.requests import Call, Capture, Ended, Ran, Run
from outlast._campaign.supervisor.servers import Servers
from outlast._system import framing, oom, processes
from outlast._system.group_guard import GroupGuard
from outlast._system.processes import STOP_SIGNALS
from outlast._system.reaper import Reaper, reap

MARK = "OUTLAST_OUTPUT"  # each attempt has a value of its own

_LONGEST_WAIT = 86400.0  # `select` refuses absurd timeouts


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
        self._servers: Servers | None = None
        # By which the command's orphans are known, where they cannot be adopted.
        self._mark: str | None = None
        self._is_starting = self._must_leave = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._leave_when_started)
        for number in (signal.SIGQUIT, signal.SIGTSTP):
            signal.signal(number, signal.SIG_DFL)  # whoever started the runner may have ignored them
        # SIGCONT wakes even a supervisor that somebody has stopped.
        signal.signal(signal.SIGCONT, self._leave_if_orphaned)
        processes.continue_on_parent_death()
        # The socket's end has done that so far, but would at every request too.
        fcntl.fcntl(self._socket, fcntl.F_SETFL, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # commands inherit the mask

    def serve(self) -> NoReturn:
        try:
            while True:
                try:
                    match request := self._receive():
                        case Run():
                            reply = framing.pack(self._run(request))
                        case Capture():
                            reply = framing.pack(self._capture(request))
                        case Call():
                            reply = framing.pack(request.function(*request.arguments))
                        case _:  # a `Cancel` that crossed the reply
                            continue
                except OSError as error:
                    reply = framing.pack(OSError(error.errno, error.strerror, str(error.filename)))
                with contextlib.suppress(ConnectionError):
                    while reply:
                        reply = reply[os.write(self._socket, reply) :]
        except Exception:
            sys.excepthook(*sys.exc_info())
        self._leave()

    # Requests

    def _run(self, run: Run) -> Ran:
        self._mark = None if self._reaper.adopts else run.env.get(MARK)
        with contextlib.ExitStack() as opened:
            output = setup_output = self._open(opened, run.log, run.cap)
            if run.setup or run.teardown:
                setup_output = self._open(opened, run.setup_log, run.cap and Cap(run.cap.size))
            aside = run._replace(timeout=run.timeout and run.timeout + run.setup_allowance)
            part, ended = "setup", Ended("passed")
            if run.setup:
                ended = self._command(aside, run.setup, setup_output)
            if ended.outcome == "passed":
                servers = self._servers = Servers() if run.setup else None
                part, ended = "", self._command(run, run.argv, output)
                if servers and ended.outcome in ("passed", "failed") and (death := servers.death()):
                    part, ended = "setup", ended._replace(outcome="failed", reason=death, status=None)
            if run.teardown and ended.outcome != "cancelled":
                if ended.outcome == "timeout":
                    self._end_the_rest()
                after = self._command(aside, run.teardown, setup_output)
                if ended.outcome == "passed" and after.outcome != "passed":
                    part, ended = "teardown", after
            return Ran(part, ended, self._end_the_rest())

    def _capture(self, capture: Capture) -> tuple[int | None, str, str]:
        import tempfile

        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                os.chdir(capture.workdir)
                start = time.monotonic()
                pid = self._start(capture.argv, env=capture.env, stdout=stdout, stderr=stderr)
            except OSError as error:
                return 127, "", f"{error.filename}: {error.strerror}"
            status = self._wait(pid, start, capture.timeout).status
            self._end_the_rest()
            stdout.seek(0)
            stderr.seek(0)
            said = stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace")
        return None if status is None or status < 0 else status, *said

    # Waiting

    def _open(self, opened: contextlib.ExitStack, path: str, cap: Cap | None) -> int:
        self._logs.append(log := Log(path, cap))
        opened.callback(log.close)
        opened.callback(self._logs.remove, log)
        return log.sink

    def _command(self, run: Run, argv: Sequence[str], output: int) -> Ended:
        try:
            os.chdir(run.workdir)
            oom_kills, start = oom.kills(), time.monotonic()
            pid = self._start(argv, env=self._environment | run.env, stdout=output, stderr=output)
        except OSError as error:
            return Ended("failed", f"could not start: {error.filename}: {error.strerror}")
        ended = self._wait(pid, start, run.timeout)
        if ended.outcome == "timeout":
            self._leave_evidence(output)
        # A shell passes the death of its last command on as 128 and the signal.
        elif ended.status in (-signal.SIGKILL, 128 + signal.SIGKILL) and oom.kills() > oom_kills:
            ended = ended._replace(reason=f"killed by {oom.KILLER}")
        return ended

    def _leave_evidence(self, output: int) -> None:
        """End the log with what the command was doing, before anything of it is ended."""
        from outlast._system.evidence import Evidence

        for log in self._logs:
            log.follow()
        text = Evidence(processes.own_descendants()).wait()
        with contextlib.suppress(OSError), open(output, "wb", closefd=False) as file:
            file.write(f"\noutlast: the time limit has passed.\n{text}\n".encode())

    def _start(self, argv: Sequence[str], **popen: Any) -> int:
        self._is_starting = True
        try:
            pid = self._guards[0].start(argv, **popen)
            self._guards.append(self._guards.pop(0))
            return pid
        finally:
            self._is_starting = False
            if self._must_leave:
                self._leave()

    def _wait(self, pid: int, start: float, timeout: float | None) -> Ended:
        """Waits for a program. `start` is from before its spawn, since on a busy machine it may be over after that."""
        while True:
            left = min(start + timeout - time.monotonic(), _LONGEST_WAIT) if timeout else None
            silent = {log.fileno(): log for log in self._logs if not log.is_followed}
            readers = [self._reaper.fileno(), self._socket, *silent]
            ready, _, _ = select.select(readers, [], [], left and max(left, 0))
            seconds = time.monotonic() - start
            if self._reaper.fileno() in ready:
                os.read(self._reaper.fileno(), 1 << 16)
            # Not through the reaper, which keeps only exit statuses.
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                if child[0] == pid:
                    return _ended(os.waitstatus_to_exitcode(child[1]), time.monotonic() - start, child[2])
                if self._servers:
                    self._servers.reaped(child[0], os.waitstatus_to_exitcode(child[1]))
            for descriptor in silent.keys() & ready:
                silent[descriptor].follow()
            if self._socket in ready:
                self._receive()
                return Ended("cancelled", seconds=seconds)
            if timeout and seconds >= timeout:
                return Ended("timeout", seconds=seconds)

    def _receive(self) -> Any:
        return pickle.loads(self._read(framing.body_size(self._read(framing.HEADER))))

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
            self._leave_when_started()

    def _leave_when_started(self, *_: object) -> None:
        """Leaves, but not while a command is starting: until its exec, that may have these handlers too."""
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
        """Ends whatever the commands have left running. Returns the processes that would not die."""
        survivors: list[psutil.Process] = []
        if self._mark or reap().children_left:
            for log in self._logs:
                log.follow()
        if mark := self._mark:
            survivors = processes.end(lambda: processes.marked(MARK, [mark]))
        # A listing can miss a process that forks and exits meanwhile, but the kernel knows if children are left.
        for grace in (processes.GRACE, 0, 0, 0):
            if survivors or not reap().children_left:
                break
            survivors = processes.end_descendants(grace)
        if not self._reaper.adopts:
            for guard in self._guards:
                guard.signal_now()
        return [processes.describe(process) for process in survivors]


def _ended(status: int, seconds: float, used: resource.struct_rusage) -> Ended:
    reason = processes.describe_exit(status) if status else None
    return Ended(
        outcome="failed" if status else "passed",
        reason=f"killed by {reason}" if status < 0 else reason,
        status=status,
        seconds=seconds,
        cpu_seconds=used.ru_utime + used.ru_stime,
        peak_bytes=used.ru_maxrss * 1024,
    )


if __name__ == "__main__":
    Supervisor(*map(int, sys.argv[1:])).serve()
