"""How a worker ends its session: the suite's closing code, and then the interpreter's.

What the worker's own tests have set going is ended for real. What start-up has left to do is rehearsed, since the
main process will do it after the last test. xdist does that for real in each worker, but its workers last until the
run's end, and none shares its start-up with another. A plugin that asks whether it is in a worker is written for
that, and is trusted with all but the effects that the main process will have too.
"""

import atexit
import copy
import logging
from collections.abc import Sequence
from typing import Any, NoReturn

import pytest

from outlast._pytest.common.descriptors import Descriptor
from outlast._pytest.common.output import flush_streams, read_cut, redirected
from outlast._pytest.common.writers import Writers
from outlast._pytest.compat import closing, hooks, interpreter, reporters
from outlast._pytest.compat.closing import ClosingCode, Step
from outlast._pytest.compat.known_plugins import Needs, is_known, needs
from outlast._pytest.ending.effects import Effects
from outlast._pytest.ending.journal import Circumstances, Journal, ending_folder, read_ending
from outlast._pytest.ending.probe import Findings
from outlast._pytest.ending.rehearsal import EXIT_HANDLERS, Rehearsal
from outlast._pytest.ending.shadow import Shadow
from outlast._pytest.ipc import pickling
from outlast._pytest.ipc.claims import CLOSING
from outlast._pytest.ipc.messages import Role, WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.worker import isolation
from outlast._pytest.worker.overwrites import Overwrites
from outlast._system.unpatched import real

_MOST_OUTPUT_KEPT = 2000  # characters of a report that is kept for the closing hooks


class SessionEnd:
    def __init__(
        self, session: pytest.Session, code: ClosingCode, writers: Writers, shared: Sequence[Descriptor]
    ) -> None:
        """Prepare before the first test, in the fork server if there is one. See `Effects` for `shared`."""
        self._session, self._config, self._code, self._writers = session, session.config, code, writers
        self._effects = Effects(writers, shared)
        self._reports: list[pytest.TestReport] = []
        self._postponed: list[Step] = []
        code.forget_known_exit_handlers()
        self._finalizers = interpreter.set_finalizers_aside()
        # Python calls the newest handler first, so this one comes between the tests' and those of start-up.
        atexit.register(self._before_older_exit_handlers)
        listeners = hooks.implementations(self._config, "pytest_runtest_logreport")
        if code.has_steps or not all(is_known(each.plugin) for each in listeners):
            self._config.pluginmanager.register(_ReportKeeper(self._reports), "outlast-reports")

    def connect(self, scratch: Scratch, spec: WorkerSpec, overwrites: Overwrites) -> None:
        self._scratch, self._spec, self._overwrites = scratch, spec, overwrites
        self._output = isolation.create(scratch, spec.slot, "closing")

    def begin(self, status: int) -> None:
        """Begin the rehearsal, after the last test.

        `status` is what pytest would exit with, as far as this worker knows.
        """
        scratch, spec, overwrites, self._status = self._scratch, self._spec, self._overwrites, status
        self._probe = Findings(scratch.folder)
        self._journal = Journal(ending_folder(scratch.folder, spec.number))
        original = None
        if spec.control_of is not None:
            original = read_ending(ending_folder(scratch.folder, spec.control_of))
        self._shadow = Shadow(self._journal, spec.run_began, original)
        self._effects.install(self._journal, self._shadow)
        overwrites.enter(CLOSING, saves=True)
        overwrites.is_rehearsed = self._effects.shadows_files
        self._effects.files.discards_writes = spec.role is Role.EXPERIMENT
        circumstances = original and original.circumstances
        if circumstances:
            self._status = circumstances.status
        self._rehearsal = Rehearsal(
            self._session,
            self._effects,
            self._journal,
            self._status,
            lambda: read_cut(self._output, spec.max_output),
        )
        if circumstances:
            self._reports[:] = [
                reporters.rebuild(self._config, data) for data in pickling.unpack(circumstances.reports)
            ]
            with redirected(self._output):
                self._rehearsal.hear_of(self._reports)
        self._rehearsal.count(self._reports)

    def call_hooks(self, failed: bool) -> None:
        config: Any = self._config
        session = self._session
        config.workeroutput.update(
            exitstatus=int(failed), shouldfail=session.shouldfail, shouldstop=session.shouldstop
        )
        with redirected(self._output):
            self._finish_known_plugins()
            for step in self._code.hook_steps(session):
                self._run(step)

    def _finish_known_plugins(self) -> None:
        arguments = {"session": self._session, "config": self._config, "exitstatus": self._session.exitstatus}
        for hook in filter(self._is_expected_in_a_worker, (closing.FINISH, closing.UNCONFIGURE)):
            every = hooks.implementations(self._config, hook)
            chosen = [each for each in every if needs(each.plugin, Needs.FINISH)]
            hooks.call_only(self._config, hook, chosen, **arguments)
        self._session.exitstatus = pytest.ExitCode(self._status)

    def _is_expected_in_a_worker(self, hook: str) -> bool:
        """Whether a plugin for xdist expects this hook here. Only what was configured here may be unconfigured here."""
        if hook in (closing.UNCONFIGURE, closing.CLEANUP):
            return self._spec.collects
        return hook in (closing.LOOP, closing.FINISH)

    def call_cleanups(self) -> None:
        with redirected(self._output):
            for step in self._code.cleanup_steps():
                self._run(step)
        if not self._postponed:
            self._rehearsal.conclude()

    def _run(self, step: Step) -> None:
        probe = self._probe
        knows_of_workers = step.file in probe.aware_files or step.name in probe.main.asked
        if knows_of_workers and self._is_expected_in_a_worker(step.hook):
            self._rehearsal.run(step, only_those_of=probe.main)
        elif step.name in probe.main.connected:
            self._postponed.append(step)  # until nothing is left that may use the network
        else:
            with redirected(self._output, stream=2):
                self._rehearsal.run(step)

    def call_exit_handlers(self) -> None:
        try:
            interpreter.run_exit_handlers()
        finally:
            self._rehearsal.end()
        logging.shutdown()  # it only flushes and closes, so it need not be rehearsed
        self._writers.flush()
        self._save_circumstances()

    def _before_older_exit_handlers(self) -> None:
        interpreter.join_child_processes()
        # The main process will print whatever the rest prints. It is shown only if this worker fails the run.
        flush_streams()
        for stream in (1, 2):
            real.dup2(self._output, stream)
        if self._postponed or EXIT_HANDLERS in self._probe.main.connected:
            self._rehearsal.go_offline()
        if self._postponed:
            for step in self._postponed:
                self._rehearsal.run(step)
            self._rehearsal.conclude()
        interpreter.restore_finalizers(self._finalizers)
        self._shadow.at_exit = True
        self._rehearsal.begin(EXIT_HANDLERS)

    def _save_circumstances(self) -> None:
        if self._journal.is_empty or self._spec.role is not Role.TESTS:
            return
        if not read_ending(self._journal.folder).is_within(self._probe.main):
            reports = [reporters.serialise(self._config, report) for report in self._reports]
            self._journal.add(Circumstances(self._status, pickling.pack(reports), self._shadow.seen))

    def exit(self, has_failed: bool) -> NoReturn:
        """End the process, with effects withheld: most of what its finalisers remove is start-up's."""
        spec = self._spec
        if spec.role is Role.EXPERIMENT and spec.control_of is None:
            interpreter.exit_through_c(0)
        # Shutting down finalises native objects too, which may crash or complete a file, but it costs more than a
        # replacement. A rank serves one test, and PyTorch's shutdown takes ten times as long as most of those.
        is_spared = has_failed or (spec.rank and not spec.rank.uses_mpi)  # MPI ends in the shutdown
        shuts_down = not is_spared or self._may_have_unfinished_files()
        self._rehearsal.begin("the interpreter's shutdown")
        self._writers.finalizers.call()
        if shuts_down:
            self._code.drop_attributes(self._session)
            interpreter.shut_down(0)
        self._rehearsal.end()
        interpreter.exit_through_c(0)

    def _may_have_unfinished_files(self) -> bool:
        """Whether some file may be complete only once it is finalised, as a database or an archive is."""
        return self._overwrites.has_written or not all(
            each.is_added_to for each in self._writers.open_files()
        )


class _ReportKeeper:
    """A plugin that keeps the reports. Closing hooks may count them, and a control must hear of the same ones."""

    def __init__(self, reports: list[pytest.TestReport]) -> None:
        self._reports = reports

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.sections and sum(len(text) for _, text in report.sections) > _MOST_OUTPUT_KEPT:
            report = copy.copy(report)
            report.sections = []
        self._reports.append(report)
