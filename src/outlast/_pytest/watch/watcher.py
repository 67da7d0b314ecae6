"""The process that the user starts with `--outlast-watch`. It imports nothing of the suite's."""

import contextlib
import functools
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from outlast._pytest.common.output import say
from outlast._pytest.inputs import file_uses, start
from outlast._pytest.inputs.digests import Digests
from outlast._pytest.inputs.paths import status_of
from outlast._pytest.inputs.project import TooManyFiles, is_an_editors
from outlast._pytest.watch import server
from outlast._pytest.watch.run import FINDINGS, JOURNAL, STALE, Findings
from outlast._pytest.watch.saves import Saves, Verdict
from outlast._system.processes import STOP_SIGNALS, continue_on_parent_death, describe_exit, preparing
from outlast._system.unpatched import real

_QUIET_MS = 15  # between the events of one save
_ROUND_MS = 30
_SETTLED = 1_000_000_000  # nanoseconds
_OF_TOOLS = re.compile(r"(^|/)\.(git|hg|svn|\w+_cache)/")
_say = functools.partial(say, stream=1)


def watch(config: pytest.Config) -> int:
    """Watch until a signal comes. Returns the exit status."""
    try:
        import watchfiles  # noqa: F401
    except ImportError:
        raise pytest.UsageError(
            "--outlast-watch needs watchfiles: install outlast with its watch extra"
        ) from None
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="outlast-watch-") as folder:
        watcher = Watcher(config, Path(folder))
        try:
            watcher.loop()
        except KeyboardInterrupt:
            pass
        except (TooManyFiles, OSError) as error:
            raise pytest.UsageError(f"--outlast-watch: {error}") from None
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)  # the run itself hears a second Ctrl-C
            watcher.stop_server()
    return pytest.ExitCode.INTERRUPTED


class Watcher:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config, self._folder, self._project = config, folder, start.project_of(config)
        self._saves = Saves(Digests({}).now)
        self._server: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._findings: Findings | None = None  # from which the server has been started
        self._watched = {self._project.root}
        self._logs: set[str] = set()
        self._installation, self._looked_at = self._project.installation(), 0
        self._may_preload = True
        self._is_running = False
        self._is_wanted = True  # a run, as soon as none is going
        self._ended_at = 0  # the last run, by the clock of files

    def loop(self) -> None:
        while True:
            watched = set(self._watched)
            for paths in self._changes():
                self._hear_server()
                self._weigh(paths)
                self._look_at_packages()
                if self._is_wanted and not self._is_running:
                    self._start_run()
                if self._watched != watched:
                    break

    def _changes(self) -> Iterator[set[str]]:
        """The paths that have changed, or none, every few moments."""
        import watchfiles

        for changes in watchfiles.watch(
            *self._watched,
            debounce=500,
            step=_QUIET_MS,
            rust_timeout=_ROUND_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
            watch_filter=lambda change, path: self._matters(path),
        ):
            yield {path for _, path in changes}

    def _matters(self, path: str) -> bool:
        is_a_tools = _OF_TOOLS.search(name := self._project.name(path)) or is_an_editors(name)
        return not (is_a_tools or self._project.is_ignored(path) or os.path.isdir(path))  # noqa: PTH112

    def _weigh(self, paths: set[str]) -> None:
        if not paths:
            return
        written = self._logs | file_uses.read_journal(
            self._folder / JOURNAL, file_uses.WRITTEN, self._project
        )
        for path in sorted(paths):
            status = status_of(path)
            changed_at = status.st_ctime_ns if status else real.file_clock() - 10 * _ROUND_MS * 1_000_000
            if self._is_running or changed_at <= self._ended_at:
                verdict = self._saves.during_a_run(path, written)
            elif path in self._logs:
                verdict = Verdict.NOTHING
            else:
                verdict = self._saves.while_idle(path)
            if verdict is not Verdict.NOTHING and not self._is_wanted:
                self._is_wanted = True
                _say(f"{self._project.name(path)} changed")
            if verdict is Verdict.AT_ONCE and self._is_running:
                self._send(server.STOP)

    def _look_at_packages(self) -> None:
        """Want a run once an installation has come to rest. Watching all installed files would take too long."""
        if (now := real.file_clock()) - self._looked_at > _SETTLED:
            installation, self._looked_at = self._project.installation(), now
            if installation != self._installation and now - installation[0] > _SETTLED:
                self._installation, self._is_wanted = installation, True
                _say("the installed packages changed")

    # The server

    def _start_run(self) -> None:
        self._saves.begin_run({entry.path for entry in self._project.walk()})
        self._logs = file_uses.logs()
        (self._folder / JOURNAL).write_bytes(b"")
        self._is_running, self._is_wanted = True, False
        if self._server is None:
            self._start_server()
        self._send(server.RUN)

    def _send(self, order: str) -> None:
        with contextlib.suppress(ConnectionError):  # its death is heard of as the run's end
            if self._server:
                self._server[1].send(order)

    def _hear_server(self) -> None:
        if not (self._server and self._server[1].poll()):
            return
        was_running, self._is_running, self._ended_at = self._is_running, False, real.file_clock()
        try:
            code = self._server[1].recv()
        except (EOFError, ConnectionError):
            _say(f"the server ended with {describe_exit(self._server[0].wait())}")
            # A library has crashed as it was preloaded. Without it, the run says what is wrong.
            code = STALE if self._findings and was_running else 1
            self._may_preload = self._findings is None
            self._findings = None
            self.stop_server()
        if code == STALE:
            _say("the libraries have to be imported again")
            self._findings, self._is_wanted = None, True
            self.stop_server()
            return
        if code < 0:
            _say(f"the run ended with {describe_exit(code)}")
        self._learn()
        if not self._is_wanted:
            _say("waiting for a save; Ctrl-C ends this")

    def _learn(self) -> None:
        """Start a server that has the libraries which the last run had to import itself."""
        file = self._folder / FINDINGS
        if not file.exists():
            return
        found: Findings = pickle.loads(file.read_bytes())
        file.unlink()
        for path in sorted(found.modules, key=len):  # an editable install may lie outside rootdir
            if not path.startswith(tuple(self._watched)):
                self._watched.add(f"{Path(path).parent}/")
        known = self._findings.plan if self._findings else found.plan._replace(imports=[])
        names = {each.module for each in known.imports}
        if self._may_preload and (new := [each for each in found.plan.imports if each.module not in names]):
            plan = known._replace(
                imports=known.imports + new, forbidden=known.forbidden | found.plan.forbidden
            )
            self.stop_server()
            self._findings = found._replace(plan=plan)
            self._start_server()

    def _start_server(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs, preparing(continue_on_parent_death) as prepare:
            given = self._config.invocation_params
            setup = server.Setup(theirs.fileno(), sys.argv, list(given.args), self._project, self._findings)
            command = server.command(setup, self._folder, sys.path)
            process = subprocess.Popen(command, cwd=given.dir, pass_fds=[theirs.fileno()], preexec_fn=prepare)
        self._server = process, Connection(ours.detach())

    def stop_server(self) -> None:
        """End it, and with it the run and all that runs have left behind."""
        if self._server:
            (process, connection), self._server = self._server, None
            connection.close()
            process.wait()
