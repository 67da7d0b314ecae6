"""A scratch project in which tests run `pytest` and `outlast` as a user would."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

SCRIPTS = Path(sys.executable).parent
REPOSITORY = Path(__file__).parent.parent
PATIENCE = 90  # seconds; only a hang should reach it, even on a loaded machine


@dataclass
class Ran:
    code: int
    out: str  # stdout and stderr together

    def __repr__(self):
        return f"Ran(code={self.code})\n{self.out[-5000:]}"


def skip_unless_in_ci(reason):
    """For a test that needs something of the kernel. CI sets REQUIRE_KERNEL, so it cannot skip there unnoticed."""
    (pytest.fail if os.environ.get("REQUIRE_KERNEL") == "1" else pytest.skip)(reason)


def wait_until(condition, seconds=PATIENCE):
    """Returns the condition's first true value."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"not true within {seconds} s"
        time.sleep(0.02)
    return value


def children(process, recursive=False):
    """Unlike psutil's, this does not read every process of the machine."""
    found = []
    with contextlib.suppress(OSError):
        for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(int(pid)))
    return found + [below for child in found if recursive for below in children(child, True)]


def _stop_ignoring_signals():
    # A shell starts background jobs with these ignored. Children inherit that, but not a handler.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


class Project:
    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)
        foreign = (
            "PYTEST_",
            "OUTLAST_",
            "COV_",
            "COVERAGE_",
            "PYTHONHASHSEED",
            "PYTHONDONTWRITEBYTECODE",
            "CI",
        )
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.env.pop("PYTHONUNBUFFERED", None)
        self.env["PATH"] = f"{SCRIPTS}{os.pathsep}{self.env['PATH']}"
        self.env["COLUMNS"] = "160"
        # Every process that the project starts inherits this, which is how `leftovers` knows them.
        self.env["TEST_PROJECT"] = self._badge = str(root)
        self._started = []

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Cached bytecode would pass for a new text of the same size, written within the same second.
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        path.write_text(textwrap.dedent(text).removeprefix("\n"), encoding="utf-8")
        return path

    def read(self, name):
        """The file's text, or nothing if it does not exist yet."""
        path = self.root / name
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""

    def lines(self, name):
        return self.read(name).splitlines()

    def start(self, *argv, **popen):
        """Start a command in a session of its own. Its output so far is `output(process)`."""
        _stop_ignoring_signals()
        log = self.root.with_name(f"{self.root.name}-{len(self._started)}.log")
        with log.open("wb") as file:
            defaults = {
                "cwd": self.root,
                "env": self.env,
                "stdin": subprocess.DEVNULL,
                "stdout": file,
                "stderr": subprocess.STDOUT,
                "start_new_session": True,
            }
            process = subprocess.Popen([str(word) for word in argv], **defaults | popen)
        process.log = log
        self._started.append(process)
        return process

    def output(self, process):
        return process.log.read_text(encoding="utf-8", errors="replace")

    def finish(self, process, seconds=PATIENCE):
        try:
            return Ran(process.wait(seconds), self.output(process))
        except subprocess.TimeoutExpired:
            raise AssertionError(
                f"still running after {seconds} s:\n{self.output(process)[-5000:]}"
            ) from None

    def run(self, *argv, **popen):
        return self.finish(self.start(*argv, **popen))

    def start_outlast(self, *args, **popen):
        return self.start(SCRIPTS / "outlast", *args, **popen)

    def outlast(self, *args, **popen):
        return self.finish(self.start_outlast(*args, **popen))

    def leftovers(self):
        """The live processes that this project started, however far they detached."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT") == self._badge:
                    found.append(process)
        return found

    def is_running(self, *argv):
        """Whether one of this project's processes has just these arguments."""
        for process in self.leftovers():
            with contextlib.suppress(psutil.Error):
                if tuple(process.cmdline()) == argv:
                    return True
        return False

    def close(self):
        """Fail if anything outlives the test by more than outlast's promised five seconds."""
        try:
            for process in self._started:
                process.kill()
                process.wait()
            wait_until(lambda: not self.leftovers(), 5)
        except AssertionError:
            raise AssertionError(
                f"left running: {[(each.status(), *each.cmdline()) for each in self.leftovers()]}"
            ) from None
        finally:
            for process in self.leftovers():
                with contextlib.suppress(psutil.Error):
                    process.kill()
