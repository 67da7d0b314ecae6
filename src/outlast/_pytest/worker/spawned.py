"""A worker that starts pytest and collects the suite again, spawned or preloaded: its start, and its plugin."""

import contextlib
import os
import pickle
import random
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import pytest

from outlast._pytest.common import heap
from outlast._pytest.common.open_files import OpenFiles
from outlast._pytest.common.output import flush_streams
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.common.writers import Writers
from outlast._pytest.compat import (
    absent_paths,
    capture,
    carried_fixtures,
    internals,
    interpreter,
    plugin_objects,
    plugins,
    replaced,
    reporters,
    warm_up,
    xdist,
)
from outlast._pytest.compat.carried_fixtures import Carried
from outlast._pytest.compat.closing import ClosingCode
from outlast._pytest.compat.rewriting import Rewriter, Rewritten
from outlast._pytest.inputs import start as inputs
from outlast._pytest.inputs.file_uses import FileUses
from outlast._pytest.ipc import channel, pickling
from outlast._pytest.ipc.claims import START_UP
from outlast._pytest.ipc.messages import Role, WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.options import MPI_RANKS, PLUGIN_NAME
from outlast._pytest.worker import isolation
from outlast._pytest.worker.loop import Collected, Worker
from outlast._pytest.worker.overwrites import Overwrites
from outlast._pytest.worker.preload_check import Libraries
from outlast._pytest.worker.session_end import SessionEnd
from outlast._system import processes
from outlast._system.grouping import grouped_by
from outlast._system.unpatched import real


class Invocation(NamedTuple):
    """What a spawned worker needs to collect as the main process did."""

    argv: list[str]
    arguments: list[str]
    absent_paths: set[str]
    plugins: list[str | bytes]
    nodeids: list[str]
    deselected: list[str]
    random_state: Any
    plugin_data: dict[str, Any]
    fixtures: list[Carried]
    rewritten: dict[Path, Rewritten]
    hung: Sequence[Path] = ()  # files and folders that the main process has given up importing


def python(module: str) -> list[str]:
    """The command for an interpreter like this one that calls the module's `main`.

    Its argument and `sys.path` follow.
    """
    # The path comes first, or outlast itself might not be found.
    boot = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import main; main(sys.argv[1])"
    return [sys.executable, *interpreter.flags(), "-c", boot]


def leave_invocation(config: pytest.Config, scratch: Scratch, invocation: Invocation) -> None:
    scratch.make_file("invocation", pickle.dumps(invocation))
    internals.append_to_log_file(config)


def common_hash_seed() -> dict[str, str]:
    """A variable that gives all workers one hash seed, so that they agree on what `test[value0]` of a set means."""
    given = os.environ.get("PYTHONHASHSEED", "random")
    return {"PYTHONHASHSEED": given if given.isdigit() else str(random.SystemRandom().randrange(1, 2**32))}


def start(scratch: Scratch, spec: WorkerSpec, folder: Path, path: list[str]) -> NoReturn:
    """In a child of the fork server: become the wrapper or the interpreter."""
    # A wrapper's output is kept for the report. The interpreter inside it gets the terminal back.
    terminal, environment = (os.dup(1), os.dup(2)), os.environ | spec.environment
    name = "launcher" if spec.role is Role.LAUNCHER else "wrapper"
    output = os.open(scratch.path(spec.slot, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream, saved in enumerate(terminal, 1):
        os.set_inheritable(saved, spec.role is not Role.LAUNCHER)
        if not spec.shows_output:
            os.dup2(output, stream)
    if spec.role is Role.LAUNCHER:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # it would read the terminal, for its first rank
        # An enclosing srun may have numbered this process, and no rank must take that number for its own.
        environment = {name: value for name, value in environment.items() if name not in MPI_RANKS}
        spec_file = scratch.mpi_job(spec.number)
    else:
        spec_file = scratch.path(spec.slot, "spec")
        spec_file.write_bytes(pickling.pack((spec, terminal)))
    os.chdir(folder)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(spec.command[0], [*spec.command, str(spec_file), *path], environment)


def main(spec_file: str) -> None:
    spec, (stdout, stderr) = pickling.unpack(Path(spec_file).read_bytes())
    for stream, saved in ((1, stdout), (2, stderr)):
        with contextlib.suppress(OSError):  # the wrapper has closed it
            os.dup2(saved, stream)
            os.close(saved)
    sys.exit(run_pytest(Scratch(Path(spec_file).parent), spec, None))


def run_preloaded(scratch: Scratch, spec: WorkerSpec, libraries: Libraries) -> NoReturn:
    """Start pytest as a worker, in a child of the preloading fork server."""
    os.environ.update(spec.environment)
    # The libraries' exit handlers would remove what all their forks use, such as a temporary folder.
    code = run_pytest(scratch, spec, libraries)
    flush_streams()
    os._exit(code)


def run_pytest(scratch: Scratch, spec: WorkerSpec, libraries: Libraries | None) -> int:
    """Run pytest with the worker's plugin. It returns, with a status, only if it has not got as far as the tests."""
    invocation: Invocation = pickle.loads((scratch.folder / "invocation").read_bytes())
    sys.argv[:] = invocation.argv
    # The main process has printed whatever starting and collecting print. This is read only if they fail here.
    stdout = os.dup(1)
    os.dup2(isolation.create(scratch, spec.slot, "start"), 1)
    plugin = SpawnedPlugin(scratch, spec, invocation, stdout, libraries)
    return (
        pytest.main(invocation.arguments, plugins=[plugin, *plugin_objects.rebuild(invocation.plugins)]) or 1
    )


class SpawnedPlugin:
    """Takes the place of the main process's `MainPlugin`."""

    __name__ = PLUGIN_NAME

    def __init__(
        self,
        scratch: Scratch,
        spec: WorkerSpec,
        invocation: Invocation,
        stdout: int,
        libraries: Libraries | None,
    ) -> None:
        self._scratch, self._spec, self._invocation, self._stdout = scratch, spec, invocation, stdout
        self._problems: list[str] = []
        self._wanted = {path for file in map(Path, spec.only_files) for path in (file, *file.parents)}
        self._open_files = OpenFiles()
        self._began = real.monotonic()
        self._libraries, self._environment = libraries, dict(os.environ)

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        absent_paths.hide(parser, self._invocation.absent_paths)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Any:
        self._config = early_config
        project = inputs.project_of(early_config)
        FileUses(early_config, project, self._spec.run_began)
        if self._spec.records:
            inputs.observe(early_config, project)
        self._overwrites = Overwrites(self._scratch.folder, self._spec, early_config.invocation_params.dir)
        self._closing_code = ClosingCode(early_config)
        self._randomness = Randomness(self._invocation.random_state)
        self._adapters = plugins.named(early_config, self._invocation.plugin_data)
        isolation.take_identity(early_config, self._spec)
        xdist.prepare(early_config)
        self._stop_intercepting = Rewriter(early_config).intercept(lambda: self._invocation.rewritten, None)
        for adapter in self._adapters:
            adapter.spawned(self._invocation.plugin_data[adapter.name])
        return (yield)

    def take_over(self) -> None:
        options = self._config.option
        replaced.switch_off(self._config)
        xdist.become_spawned_worker(self._config)
        # The main process has done these, and doing them again would destroy its work.
        vars(options).update(cacheclear=False, basetemp=self._spec.temp, log_file_mode="a", debug=None)
        for adapter in self._adapters:
            adapter.spawned_configuring()

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self) -> None:
        # Once the session starts it is too late to keep the terminal from printing a header.
        reporters.mute_known(self._config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Any:
        replaced.register_markers(self._config)
        reporters.mute_known(self._config)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Any:
        if self._spec.only_files:
            self._config.args, self._config.option.pyargs = list(self._spec.only_files), False
        result = yield
        self._closing_code.collected()
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Skip the neighbours of the only files to collect, for each of which pytest would make a node."""
        return True if self._wanted and collection_path not in self._wanted else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if collector.path in self._invocation.hung and not isinstance(collector, pytest.Session):
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._problems.append(f"{report.nodeid}:\n{report.longrepr}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._stop_intercepting()
        collected = match_items(self._invocation, session.items)._replace(errors="\n".join(self._problems))
        if self._spec.only_files:
            collected = collected._replace(extra=())
        if unfit := self._why_not_preloaded(collected):
            self._scratch.path(self._spec.slot, "unfit").write_bytes(os.fsencode(unfit))
            return True
        carried_fixtures.install(session.items, self._invocation.fixtures)
        flush_streams()
        capture.restore_stdout(self._config, self._stdout)
        session.testsfailed = 0
        self._randomness.collected()
        self._open_files.look("the suite")
        if self._spec.forks_for_each_test and self._would_share_with_a_fork():
            self._spec = self._spec._replace(forks_for_each_test=False)
        session_end = SessionEnd(
            session, self._closing_code, Writers(self._open_files.not_the_suites()), shared=()
        )
        warm_up.index_modules()
        heap.freeze()
        worker = Worker(session, collected, self._scratch, self._adapters, self._randomness, session_end)
        spec, seconds = self._spec, real.monotonic() - self._began
        if spec.is_spare:
            self._overwrites.enter(START_UP)  # what others add to its files meanwhile is not its own
            spec = channel.wait_as_spare(self._scratch, spec)
            isolation.take_identity(self._config, spec)
            self._overwrites.become(spec)
        return worker.run(spec, self._overwrites, start_seconds=seconds)

    def _would_share_with_a_fork(self) -> bool:
        shared = self._open_files.anything_shared(capture.capture_files(self._config))
        return bool(shared) or processes.has_children()

    def _why_not_preloaded(self, collected: Collected) -> str | None:
        if self._libraries is None or (self._spec.only_files and not self._spec.rank):
            return None
        if variable := self._libraries.variable_missed(self._environment, self._scratch.folder):
            return f"the suite gives {variable} another value in a worker, and a preloaded library may have read it"
        differs = collected.extra or (None in collected.items and not self._spec.only_files)
        return "a preloaded worker collected other tests" if differs else None


def match_items(invocation: Invocation, collected: Sequence[pytest.Item]) -> Collected:
    nodeids = invocation.nodeids
    by_id = grouped_by(reversed(collected), lambda item: item.nodeid)
    items = [by_id[nodeid].pop() if by_id[nodeid] else None for nodeid in nodeids]

    # A time or an address in a parameter changes its id. Such cases pair off, in order, within their function.
    matched = set(items)
    gaps = [index for index, item in enumerate(items) if item is None]
    missing = grouped_by(gaps, lambda index: _function(nodeids[index]))
    spare = grouped_by(
        (item for item in collected if item not in matched), lambda item: _function(item.nodeid)
    )
    renamed = {}
    for function, indexes in missing.items():
        if len(indexes) == len(spare[function]):
            for index, item in zip(indexes, spare[function], strict=True):
                items[index], renamed[index] = item, nodeids[index]
    in_main = Counter(map(_function, [*nodeids, *invocation.deselected]))
    more = Counter(_function(item.nodeid) for item in collected) - in_main
    return Collected(items, renamed, extra=[spare[function][-1].nodeid for function in more])


def _function(nodeid: str) -> str:
    path, _, name = nodeid.partition("::")
    return f"{path}::{name.partition('[')[0]}"
