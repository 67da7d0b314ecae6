"""Process trees: starting them, finding them, ending them, and saying how a process ended."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import psutil

GRACE = 3.0  # seconds from SIGTERM to SIGKILL
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_libc = ctypes.CDLL(None)


def start_session(argv: Sequence[str], **popen: Any) -> int:
    """Start a program in a session of its own. Returns its pid, which the caller reaps."""
    # Not `os.posix_spawn`: it has no `setsid` in a Python built for old C libraries, as conda's is.
    process = subprocess.Popen(argv, start_new_session=True, **popen)
    process.returncode = 0  # or `subprocess` would take its exit status
    return process.pid


@contextlib.contextmanager
def blocking(signals: Iterable[int]) -> Iterator[set[Any]]:
    """Blocks signals, so that a child started meanwhile begins with them blocked. Yields the earlier mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield mask
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def preparing(prepare: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Yields a `preexec_fn` that calls `prepare`, for a child that is started meanwhile.

    Until its exec the child has our handlers, which would lose its signal, raise an error, or pass it on as ours.
    """
    with blocking(STOP_SIGNALS) as mask:

        def in_child() -> None:
            prepare()
            for number in STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        yield in_child


def adopt_orphans(adopt: bool = True) -> bool:
    """Become the parent of every descendant that loses its own, so that none can detach from our tree.

    Returns whether the kernel allows it, which some sandboxes and emulators do not.
    """
    return sys.platform == "linux" and not _libc.prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def signal_on_parent_death(number: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def continue_on_parent_death() -> None:
    """For a process that has to clear up after its parent. If somebody had stopped it, it would stay for ever."""
    signal_on_parent_death(signal.SIGCONT)


def allow_tracing_by(pid: int) -> None:
    """Let that process and all below it trace this one, where the kernel lets only ancestors, as Ubuntu's does."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def exit_with_us(number: int = signal.SIGKILL) -> Callable[[], None]:
    """Returns a function for a child to call first, after which it gets this signal when its parent dies."""
    parent = os.getpid()

    def in_child() -> None:
        signal_on_parent_death(number)
        if os.getppid() != parent:
            os._exit(1)

    return in_child


def descendants(pid: int) -> list[psutil.Process]:
    """The live processes below `pid`."""
    try:
        return [process for process in psutil.Process(pid).children(recursive=True) if is_alive(process)]
    except psutil.Error:
        return []


def with_descendants(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Those of the `roots` that are alive, each followed by the live processes below it."""
    return [each for root in roots if is_alive(root) for each in (root, *descendants(root.pid))]


def foreground_group(terminal: int) -> int | None:
    """The process group that Ctrl-C reaches, or None if the descriptor is not the controlling terminal."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(terminal)
    return None


def has_children() -> bool:
    """One that has ended counts until somebody has waited for it."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:  # macOS has it only from Python 3.13
        return bool(psutil.Process().children())
    return True


def child_pids(pid: int) -> set[int] | None:
    """The children of a process's main thread, or None where the kernel does not list them."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{pid}/children", "rb") as file:  # noqa: PTH123
        return set(map(int, file.read().split()))
    return None


def own_descendants() -> list[psutil.Process]:
    """The live processes below this one. With no children at all, it does not walk the machine's processes."""
    return descendants(os.getpid()) if has_children() else []


def marked(variable: str, values: Container[str]) -> list[psutil.Process]:
    """The processes whose environment has one of these values, which only our own children were given."""
    return matching(lambda process: process.environ().get(variable, "") in values)


def matching(is_ours: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
    """The live processes that `is_ours` accepts and all below them, but never this one or its ancestors."""
    found, spared = [], {psutil.Process(), *psutil.Process().parents()}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)) not in spared and is_ours(process):
                found.append(process)
    return list(set(with_descendants(found)))


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has left reads as a zombie while its other threads run on.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    """Signal each that still exists. psutil checks that its pid has not gone to another process."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


class Termination:
    """Sends SIGTERM to what `find` returns and, after `grace`, SIGKILL until it returns nothing. Never blocks."""

    def __init__(self, find: Callable[[], list[psutil.Process]], grace: float, patience: float = 1) -> None:
        """`patience` is how long to wait for SIGKILL to work."""
        self._find, self._patience = find, patience
        self.alive = find()
        if grace:
            send(self.alive, signal.SIGTERM)
            send(self.alive, signal.SIGCONT)  # a stopped process would never see the SIGTERM
        self._kill_at = time.monotonic() + grace

    def hurry(self) -> None:
        self._kill_at = min(self._kill_at, time.monotonic())

    @property
    def given_up(self) -> bool:
        """Whether SIGKILL has had its time. What is still `alive` is another user's, or is stuck in a driver."""
        return time.monotonic() > self._kill_at + self._patience

    def poll(self) -> bool:
        """Returns whether all have gone."""
        if self.alive:
            # A walk is not atomic, and misses the child of a process that is reaped during it.
            self.alive = list({*filter(is_alive, self.alive), *(self._find() or self._find())})
            if time.monotonic() >= self._kill_at:
                send(self.alive, signal.SIGKILL)
        return not self.alive


def end(find: Callable[[], list[psutil.Process]], grace: float = GRACE) -> list[psutil.Process]:
    """Wait for a `Termination`. Returns the survivors."""
    termination, pause = Termination(find, grace), 0.001
    while not termination.poll() and not termination.given_up:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return termination.alive


def end_descendants(grace: float = GRACE) -> list[psutil.Process]:
    """End everything below this process. The caller reaps its children."""
    return end(lambda: descendants(os.getpid()), grace)


def describe(process: psutil.Process) -> str:
    try:
        return f"{' '.join(process.cmdline()) or process.name():.200} (pid {process.pid})"
    except psutil.Error:
        return f"pid {process.pid}"


def describe_exit(code: int) -> str:
    """An exit status in words. As in `subprocess`, a negative one is a signal."""
    if code >= 0:
        return f"exit status {code}"
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"
