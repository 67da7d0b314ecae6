"""Many short runs of pytest, each in a fork of a process that has imported pytest and a plugin, and nothing to test."""

import atexit
import gc
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


class ForkedPytest:
    def __init__(self, modules: Sequence[str], environment: dict[str, str]) -> None:
        self.cpu_seconds = 0.0  # of all its runs
        self._server = subprocess.Popen(
            [sys.executable, "-P", __file__, "pytest", "_pytest._argcomplete", "pdb", "unittest", *modules],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, folder: Path, arguments: Sequence[str], **variables: str) -> None:
        """As `python -m pytest` would in `folder`, with its output in benchmark.log there."""
        print(json.dumps([str(folder), arguments, variables]), file=self._server.stdin, flush=True)
        self.cpu_seconds += float(self._server.stdout.readline())

    def close(self) -> None:
        self._server.communicate()


def _serve() -> None:
    for name in sys.argv[1:]:
        importlib.import_module(name)
    for name in sys.modules["_pytest.config"].default_plugins:
        importlib.import_module(f"_pytest.{name}")
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            _run(*json.loads(line))
        *_, usage = os.wait4(pid, 0)
        print(usage.ru_utime + usage.ru_stime, flush=True)


def _run(folder: str, arguments: list[str], variables: dict[str, str]) -> None:
    atexit.register(_leave)  # after the run's own handlers
    os.chdir(folder)
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("benchmark.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    sys.path.insert(0, folder)
    sys.argv[1:] = ["-W", "ignore::pytest.PytestAssertRewriteWarning", *arguments]
    sys.exit(sys.modules["pytest"].console_main())


def _leave() -> None:
    """Spare the time that Python takes to free every module."""
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
