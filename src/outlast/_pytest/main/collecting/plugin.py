"""The main process's end of the watchdog: a plugin that works from before the conftest files until collection ends."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest

from outlast._pytest.common import audit
from outlast._pytest.common.forking import fork, kill
from outlast._pytest.common.output import flush_streams, read_cut
from outlast._pytest.compat import internals
from outlast._pytest.compat.early_settings import early_setting
from outlast._pytest.ipc import channel, pickling
from outlast._pytest.main.collecting import exits
from outlast._pytest.main.collecting.watchdog import MOST_EVIDENCE, Orders, Step, Watchdog, write_junit
from outlast._pytest.main.history.recorder import record_failed_start
from outlast._pytest.options import NOTICE_AFTER
from outlast._system import processes
from outlast._system.quantities import parse_duration
from outlast._system.unpatched import real


class WatchedCollection:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._pid = config, os.getpid()
        self._step = Step("", can_fail=False)
        self._timeout: str | None = None  # the report of the running collector's
        self.hung: list[Path] = []  # the files and folders whose collection has timed out
        self._undo = contextlib.ExitStack()
        self._is_watched = False
        self._stand_in: Path | None = None
        config.add_cleanup(self.stop)
        with contextlib.suppress(OSError):  # the run can do without
            self._start()

    def _start(self) -> None:
        config, undo = self._config, self._undo
        junit = _junit_path(config)
        self._notes = undo.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        fcntl.fcntl(self._notes, fcntl.F_SETFL, os.O_APPEND)  # both processes empty it
        steps, self._pipe = os.pipe()
        undo.callback(self._close, self._pipe)
        undo.callback(self._close, steps)  # held, so that no write fails if the watchdog is killed
        os.set_blocking(self._pipe, False)
        limits = _duration(config, "notice-after", NOTICE_AFTER), _duration(config, "collect-timeout", 0)
        orders = Orders(self._pid, steps, self._notes, *limits, junit, config)

        def watch() -> None:
            os.close(self._pipe)
            Watchdog(orders).watch()

        flush_streams()
        undo.callback(kill, psutil.Process(fork(watch, outlives_us=True)))
        self._is_watched = True
        # A conftest file may start pytest again in this process, to set LD_PRELOAD, say.
        undo.callback(audit.listen("os.exec", lambda *_: self.stop()))
        if junit and not os.path.lexists(junit):
            # The watchdog writes a moment after a death, when CI may have looked already.
            self._stand_in = junit
            undo.callback(self._remove_stand_in)
        undo.callback(internals.restore_faulthandler, config, faulthandler.is_enabled())
        faulthandler.enable(self._notes)
        faulthandler.register(channel.DUMP_STACKS, self._notes)
        undo.callback(faulthandler.unregister, channel.DUMP_STACKS)
        if threading.current_thread() is threading.main_thread():
            # Left in place afterwards, or a signal that came a moment too late would kill the process.
            signal.signal(channel.INTERRUPT, self._on_timeout)
        patch = undo.enter_context(pytest.MonkeyPatch.context())
        internals.surround_conftest_imports(config, patch, self._importing_conftest)
        undo.enter_context(exits.guarded(self._fail_instead_of_exiting))

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._is_watched = False
            self._undo.close()

    @staticmethod
    def _close(descriptor: int) -> None:
        with contextlib.suppress(OSError):  # the suite has
            real.close(descriptor)

    def _remove_stand_in(self) -> None:
        with contextlib.suppress(OSError):
            if self._stand_in:
                self._stand_in.unlink()

    def _fail_instead_of_exiting(self, leave: Callable[[int], None] = os._exit) -> None:
        """The watchdog reports this like any other death, with these notes."""
        with contextlib.suppress(OSError):
            real.write(
                self._notes, b"It exited with status 0 before any test had run, so the status is 2.\n\n"
            )
            faulthandler.dump_traceback(self._notes)
        leave(pytest.ExitCode.INTERRUPTED)

    def _record(self, step: Step, error: BaseException, status: int) -> None:
        """Record an exception that ends pytest before it has a list of tests."""
        record_failed_start(self._config, step.subject, "".join(traceback.format_exception(error)), status)

    # Steps

    def _tell(self, step: Step) -> None:
        self._step = step
        if self._is_watched:
            with contextlib.suppress(OSError):
                real.write(self._pipe, pickling.frame(tuple(step)))
            if self._stand_in and step.file:
                write_junit(self._stand_in, step, f"pytest ended during collection, last {step.words}")

    @contextlib.contextmanager
    def _within(self, step: Step) -> Iterator[None]:
        outer = self._step
        self._tell(step)
        try:
            yield
        finally:
            self._tell(outer)

    @contextlib.contextmanager
    def _importing_conftest(self, path: Path) -> Iterator[None]:
        __tracebackhide__ = True
        step = self._step._replace(file=os.path.relpath(path, self._config.rootpath))
        try:
            with self._within(step):
                yield
        except (Exception, SystemExit) as error:
            if step.can_fail:  # it ends a collector, or `pytest_collection`
                raise
            status = error.code if isinstance(error, SystemExit) else None
            self._record(
                step, error, status if status and isinstance(status, int) else pytest.ExitCode.USAGE_ERROR
            )
            if isinstance(error, SystemExit) and not status:
                raise pytest.UsageError(
                    f"importing {step.file} called sys.exit before any test had run"
                ) from error
            raise

    def _on_timeout(self, *_: object) -> None:
        if self._is_watched and self._step.can_fail and (text := read_cut(self._notes, MOST_EVIDENCE)):
            real.ftruncate(self._notes, 0)
            self._timeout = text
            pytest.fail(text, pytrace=False)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.File | pytest.Directory):
            return (yield)
        children = processes.child_pids(self._pid) or set()
        try:
            with self._within(
                Step(collector.nodeid if isinstance(collector, pytest.File) else "", can_fail=True)
            ):
                report = yield
        except pytest.fail.Exception:  # pytest imports a folder's conftest file outside its guard
            if not self._timeout:
                raise
        if not self._timeout:
            return report
        # Whatever the import has made of our exception.
        text, self._timeout = self._timeout, None
        self.hung.append(collector.path)
        _end_children((processes.child_pids(self._pid) or set()) - children)
        return pytest.CollectReport(collector.nodeid, "failed", text, None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        if self._is_watched:
            faulthandler.enable(self._notes)  # again, since pytest has given it its own file
        try:
            return (yield)
        except SystemExit as error:
            self._record(self._step, error, pytest.ExitCode.INTERNAL_ERROR)
            raise
        finally:
            self.stop()


def _end_children(pids: set[int]) -> None:
    """End what an import that was cut short has started."""
    children = [child for child in psutil.Process().children() if child.pid in pids]
    processes.end(lambda: processes.with_descendants(children), grace=1)
    for child in children:
        with contextlib.suppress(ChildProcessError):
            real.waitpid(child.pid, os.WNOHANG)


def _duration(config: pytest.Config, name: str, default: float) -> float:
    """A setting, by the first reading of the command line. One that is bad is refused when they are all read."""
    with contextlib.suppress(ValueError):
        return parse_duration(str(early_setting(config, name)))
    return default


def _junit_path(config: pytest.Config) -> Path | None:
    given = getattr(config.known_args_namespace, "xmlpath", None)
    return config.invocation_params.dir / Path(os.path.expandvars(given)).expanduser() if given else None
