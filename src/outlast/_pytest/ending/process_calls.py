"""The standard library's functions for other processes, as they act in a rehearsal."""

import contextlib
import errno
import functools
import inspect
import os
import signal
import time
from typing import Any, NoReturn

import psutil

from outlast._pytest.ending.journal import Command, Ending, Guessed, Journal, Signal
from outlast._pytest.ending.stand_ins import CannotGoOn, Function
from outlast._system.unpatched import real

_MOST_SLEEPS = 200
_LOOK_EVERY = 0.25  # seconds
_MOST_IDLE = 1.0
_MOST_BUSY = 60.0


class ProcessExit(BaseException):
    """A step has called `os._exit`."""


class ProcessCalls:
    """Stand-ins for starting, signalling and waiting for processes.

    Commands succeed at once with no output, and only this process's own descendants get signals.
    """

    journal: Journal

    def __init__(self) -> None:
        # If set, all is real but what the main process will do, as this rehearsal of its end shows.
        self.only_those_of: Ending | None = None
        self.withheld = ""  # the first such thing in this step, in words
        self.exit_code: int | None = None  # of the first call of `os._exit` in this step
        self._signalled: set[int] = set()
        self._sleeps = 0
        self._pid = 0

    def replacements(self) -> dict[Function, Function]:
        return {
            os.system: self._system,
            os.kill: self._kill,
            os.killpg: lambda group, number: self._kill(-group, number),
            os._exit: self._exit,
            time.sleep: self._sleep,
        }

    def begin_step(self) -> None:
        self.withheld, self.exit_code, self._sleeps, self._pid = "", None, 0, real.getpid()

    def end_step(self) -> None:
        if self.withheld:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def start_child(self, start: Function, *arguments: Any) -> None:
        """Stand in for `Popen._execute_child`, whose arguments these are."""
        given = inspect.signature(start).bind(*arguments).arguments
        args = given["args"]
        words = [args] if isinstance(args, str | bytes | os.PathLike) else list(args)
        if given["shell"]:
            words = ["/bin/sh", "-c", *words]
        has_input, has_output = given["p2cread"] != -1, given["c2pwrite"] != -1
        if self._withhold_command(words, given["cwd"], given["env"], repeatable=not has_input):
            if has_output:
                self.journal.add(Guessed())
            # A real child, so that its pipes and its status behave.
            given |= {"args": ":", "shell": True, "executable": None, "preexec_fn": None, "cwd": None}
        start(*given.values())

    def _system(self, command: Any) -> int:
        return 0 if self._withhold_command(["/bin/sh", "-c", command], None, None) else os.system(command)

    def _withhold_command(
        self, words: list[Any], folder: Any, environment: Any, repeatable: bool = True
    ) -> bool:
        """Record a command, unless it is to run for real. One that is given input is not `repeatable` later."""
        variables = os.environ if environment is None else environment
        command = Command(
            tuple(map(os.fsdecode, words)),
            os.path.abspath(os.fsdecode(folder or ".")),  # noqa: PTH100
            tuple((os.fsdecode(name), os.fsdecode(value)) for name, value in variables.items()),
        )
        if self.only_those_of and not self.only_those_of.includes(command):
            return False
        if repeatable:
            self.journal.add(command)
        self.note_withheld(f"it runs {command.words[2 if command.words[0] == '/bin/sh' else 0]:.60}")
        return True

    def _kill(self, pid: int, number: int) -> None:
        if pid in self._signalled:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        if (
            not number
            or _is_ours(pid)
            or (self.only_those_of and not self.only_those_of.includes(Signal(pid)))
        ):
            os.kill(pid, number)
            return
        self.journal.add(Signal(pid))
        self._signalled.add(pid)
        self.note_withheld("it signals another process")

    def _exit(self, status: int) -> NoReturn:
        if real.getpid() != self._pid:  # a child that the step has forked
            os._exit(status)
        if self.exit_code is None:
            self.exit_code = status
        raise ProcessExit

    def _sleep(self, seconds: float) -> None:
        """Sleep, unless something has been withheld. That takes no time, and no wait brings it about."""
        if not self.withheld:
            time.sleep(seconds)
            return
        self._sleeps += 1
        if self._sleeps > _MOST_SLEEPS:
            raise CannotGoOn

    def note_withheld(self, what: str) -> None:
        """Start watching the step, which may from now on wait for something that never comes."""
        if not self.withheld:
            self.withheld = what
            with contextlib.suppress(ValueError):  # this is not the main thread
                signal.signal(signal.SIGALRM, functools.partial(_end_a_wait, [time.process_time()]))
                signal.setitimer(signal.ITIMER_REAL, _LOOK_EVERY, _LOOK_EVERY)


def _end_a_wait(cpu_times: list[float], *_: object) -> None:
    """End a step that has been idle, or has spun, for too long. `cpu_times` has a reading for each look so far."""
    cpu_times.append(time.process_time())
    lately = cpu_times[-1 - int(_MOST_IDLE / _LOOK_EVERY) :]
    is_idle = len(cpu_times) > len(lately) and lately[-1] - lately[0] < 0.01 * _MOST_IDLE
    if is_idle or cpu_times[-1] - cpu_times[0] > _MOST_BUSY:
        del cpu_times[:-1]
        raise CannotGoOn


def _is_ours(pid: int) -> bool:
    """Whether it is this process or below it. A group, given as a negative number, goes by its leader."""
    try:
        process = psutil.Process(abs(pid))
        return pid == real.getpid() or real.getpid() in (parent.pid for parent in process.parents())
    except psutil.Error:
        return False
