"""What a hung tree of processes was doing: each one's state and command line, and the stacks of those that run Python.

Stacks come from py-spy or pystack, if one is installed.
"""

# ruff: noqa: PTH120 (a command supervisor does not load pathlib)
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import psutil

from outlast._system import processes
from outlast._system.quantities import format_duration, format_size
from outlast._system.text import printable
from outlast._system.unpatched import kernel_text

PATIENCE = 10.0  # seconds for the stacks
_MOST_LISTED, _MOST_DUMPED, _MOST_FRAMES, _DEEPEST_INDENT = 100, 8, 60, 20
# The arguments to try, in order. Native frames cannot always be matched with Python's, as under greenlets.
_TOOLS = {
    "py-spy": [("dump", "--native", "--pid"), ("dump", "--pid")],
    "pystack": [("remote", "--native-all", "--no-color"), ("remote", "--no-color")],
}
_PYTEST_FRAME = re.compile(r"[/(](_pytest|pluggy)/")


class Evidence:
    """Lists the processes at once, and has their stacks read meanwhile. It never blocks, unless asked to `wait`."""

    def __init__(self, tree: Sequence[psutil.Process]) -> None:
        self._listing = list(_listing(tree))
        self._give_up = time.monotonic() + PATIENCE
        self._tool = _find_tool()
        self._pythons = [each for each in tree if _runs_python(each)][:_MOST_DUMPED]
        self._dumps = [_Dump(self._tool, each.pid) for each in self._pythons] if self._tool else []

    def poll(self) -> bool:
        """Returns whether all is gathered."""
        if time.monotonic() > self._give_up:
            self.cancel()
        return all(dump.poll() for dump in self._dumps)

    def wait(self) -> str:
        while not self.poll():
            time.sleep(0.02)
        return self.text()

    def cancel(self) -> None:
        for dump in self._dumps:
            dump.cancel()

    def text(self) -> str:
        self.cancel()
        parts = ["\n".join(["Processes:", *self._listing])] if self._listing else []
        parts += [dump.text for dump in self._dumps]
        if self._pythons and not self._tool:
            parts.append("For native frames and every Python process's stack: pip install 'outlast[stacks]'")
        return "\n\n".join(parts)


class _Dump:
    """The tool's work on one process."""

    def __init__(self, tool: str, pid: int) -> None:
        self._tool, self._pid = tool, pid
        self._name = os.path.basename(tool)  # noqa: PTH119
        self._untried = list(_TOOLS[self._name])
        self._process: subprocess.Popen[bytes] | None = None
        self.text = ""
        self._start()

    def _start(self) -> None:
        try:
            self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`_finish` closes it)
            self._process = subprocess.Popen(
                [self._tool, *self._untried.pop(0), str(self._pid)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            self._fail(str(error))

    def poll(self) -> bool:
        if self._process and self._process.poll() is not None:
            has_stacks = self._finish()
            if not has_stacks and self._untried:
                self._start()
        return self._process is None

    def cancel(self) -> None:
        if not self.poll() and self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            if not self._finish():
                self._fail("it did not finish in time")

    def _finish(self) -> bool:
        """Read what the tool has printed. Returns whether that has any stack."""
        self._process = None
        with self._output:
            self._output.seek(0)
            said = self._output.read(1 << 22).decode(errors="replace")
        if stacks := shorten_stacks(said):
            self.text = f"Stacks of pid {self._pid}, by {self._name} (most recent call first):\n{stacks}"
        else:
            lines = [
                line for line in said.splitlines() if line and not line.startswith(("Process ", "Python v"))
            ]
            self._fail(lines[0] if lines else "it printed no stack")
        return bool(stacks)

    def _fail(self, why: str) -> None:
        self.text = f"{self._name} could not read pid {self._pid}: {printable(why):.300}"


def shorten_stacks(dump: str) -> str:
    """Either tool's threads, innermost frame first and without pytest's frames. Threads that stand alike are one."""
    threads: list[tuple[str, list[str]]] = []
    for line in dump.splitlines():
        if line.startswith(("Thread ", "Traceback for thread ")):
            threads.append((line, []))
        elif threads and re.match(r"    \S", line) and " in ??? (" not in line:
            # C++ names run to pages. The end of the line has the library.
            threads[-1][1].append(printable(line if len(line) <= 240 else f"{line[:120]} ... {line[-100:]}"))
    titles: dict[tuple[str, ...], str] = {}
    counts: Counter[tuple[str, ...]] = Counter()
    for title, frames in threads:
        if title.startswith("Traceback"):
            frames.reverse()
        own = tuple(_without_pytest(frames)[:_MOST_FRAMES])
        title = title.replace("Traceback for thread", "Thread").removesuffix(" (most recent call last):")
        titles.setdefault(own, printable(title))
        counts[own] += 1
    lines = []
    for own, title in titles.items():
        lines += [f"  {title}, and {counts[own] - 1} more alike" if counts[own] > 1 else f"  {title}", *own]
    return "\n".join(lines)


def _without_pytest(frames: list[str]) -> list[str]:
    for place, frame in enumerate(frames):
        if place and _PYTEST_FRAME.search(frame):
            return frames[:place]
    return frames


def _find_tool() -> str | None:
    # Beside the interpreter too, for an environment that has not been activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    return next(filter(None, (shutil.which(name, path=path) for name in _TOOLS)), None)


def _runs_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.exe().rpartition("/")[2].startswith("python") and processes.is_alive(process)
    return False


def _listing(tree: Sequence[psutil.Process]) -> Iterator[str]:
    """A line for each process, indented below its parent's."""
    pids = {each.pid for each in tree}
    children: dict[int | None, list[psutil.Process]] = defaultdict(list)
    for process in sorted(set(tree), key=lambda each: each.pid, reverse=True):
        with contextlib.suppress(psutil.Error):
            parent = process.ppid()
            children[parent if parent in pids else None].append(process)
    pending, listed = [(root, 1) for root in children[None]], 0
    while pending and listed < _MOST_LISTED:
        process, depth = pending.pop()
        pending += [(child, depth + 1) for child in children[process.pid]]
        listed += 1
        with contextlib.suppress(psutil.Error):
            yield "  " * min(depth, _DEEPEST_INDENT) + _describe(process)
    if pending:
        yield f"  and {len(pids) - listed} more"


def _describe(process: psutil.Process) -> str:
    state: str = process.status()
    if (waits_in := kernel_text(f"/proc/{process.pid}/wchan")) not in ("", "0"):
        state += f" in {waits_in}"
    cpu, size = format_duration(sum(process.cpu_times()[:2])), format_size(process.memory_info().rss)
    # The command line is in the process's own memory, and reading it would wait for as long as the process does.
    is_stuck = state.startswith(psutil.STATUS_DISK_SLEEP)
    command = (not is_stuck and shlex.join(process.cmdline())) or f"[{process.name()}]"
    return f"{process.pid} {state}, CPU {cpu}, {size}: {printable(command):.300}"
