"""What the live display costs: the same run on a terminal, with it and with pytest's dots."""

import contextlib
import os
import pty
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Row, environment, in_turns

SUITES = {"5,000 empty tests": ["pass"] * 5000, "200 tests of 20 ms of CPU": ["conftest.work()"] * 200}
WORK = """
import time
def work():
    end = time.process_time() + 0.02
    while time.process_time() < end: pass
"""


def run(folder: Path) -> Iterator[Row]:
    for number, (name, bodies) in enumerate(SUITES.items()):
        yield _compare(name, suites.make_suite(folder / str(number), bodies, conftest=WORK))


def _compare(name: str, place: Path) -> Row:
    _cpu_seconds(place, "classic")  # for the bytecode
    times = in_turns(
        {style: lambda style=style: _cpu_seconds(place, style) for style in ("progress", "classic")}
    )
    detail = f"{times['progress']:.2f} s against {times['classic']:.2f} s"
    return Row(
        f"The live display, {name}", times["progress"] / times["classic"], "of the CPU time", 1.02, detail
    )


def _cpu_seconds(folder: Path, style: str) -> float:
    """The CPU time of a run on a terminal, whose wall time varies by more than the display costs."""
    screen, device = pty.openpty()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = subprocess.Popen(
        [*suites.PYTEST, *suites.outlast(), "-o", f"console_output_style={style}"],
        cwd=folder,
        env=environment(**suites.ONLY_NAMED_PLUGINS, TERM="xterm", CI=""),
        stdin=subprocess.DEVNULL,
        stdout=device,
    )
    os.close(device)
    shown = b""
    with contextlib.suppress(OSError):  # which is how a terminal ends
        while data := os.read(screen, 1 << 16):
            shown += data
    os.close(screen)
    if process.wait() or (b"ETA" in shown) != (style == "progress"):
        raise RuntimeError(shown[-3000:].decode(errors="replace"))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
