"""Running the steps that close a session, and noting what each makes of it."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from outlast._pytest.compat import closing, hooks
from outlast._pytest.compat.closing import Step
from outlast._pytest.compat.known_plugins import is_known
from outlast._pytest.compat.reporters import RESULT_HOOKS
from outlast._pytest.ending import network
from outlast._pytest.ending.effects import Effects
from outlast._pytest.ending.journal import Connected, CutShort, Ending, Journal, Verdict
from outlast._pytest.ending.process_calls import ProcessExit
from outlast._pytest.ending.stand_ins import CannotGoOn

EXIT_HANDLERS = "an exit handler"


class Rehearsal:
    def __init__(
        self,
        session: pytest.Session,
        effects: Effects,
        journal: Journal,
        status: int,
        output: Callable[[], str],
    ) -> None:
        """`status` is the session's so far, and `output` returns what the steps have printed."""
        self.step = ""  # the name of the one that is running
        self._session, self._effects, self._journal = session, effects, journal
        self._status, self._output = status, output
        self._set_by: list[str] = []  # each step and line that has given the session a bad status
        session.exitstatus, session.testsfailed = pytest.ExitCode(status), status

    def hear_of(self, reports: Sequence[pytest.TestReport]) -> None:
        """In a process that has run no test: give these results to the plugins that are rehearsed."""
        config = self._session.config
        self._effects.withhold()
        for report in reports:
            arguments = {"report": report, "nodeid": report.nodeid, "location": report.location}
            begins, ends = report.when == "setup", report.when == "teardown"
            for hook, is_due in zip(RESULT_HOOKS, (begins, True, ends), strict=True):
                unknown = [each for each in hooks.implementations(config, hook) if not is_known(each.plugin)]
                with contextlib.suppress(Exception, CannotGoOn, ProcessExit):
                    hooks.call_only(config, hook, unknown if is_due else (), **arguments)
        self._effects.allow()

    def count(self, reports: Sequence[pytest.TestReport]) -> None:
        """Fill the terminal's statistics, which many closing hooks read, and which a worker has not kept."""
        config = self._session.config
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            for report in reports:
                category = config.hook.pytest_report_teststatus(report=report, config=config)[0]
                terminal.stats.setdefault(category, []).append(report)

    def go_offline(self) -> None:
        """Refuse the network for the rest of this process's life. No step can be real after this."""

        def note() -> None:
            with self._effects.stand_ins.set_aside():
                self._journal.add(Connected(self.step))
                self._effects.processes.note_withheld("it uses the network")

        network.refuse_connections(note)

    def run(self, step: Step, only_those_of: Ending | None = None, may_be_stuck: str = "") -> None:
        """Run one step with its effects withheld, and note its verdict.

        With `only_those_of`, its effects are real but for those. `may_be_stuck` is why it may wait in vain.
        """
        session, error = self._session, None
        self.begin(step.name, only_those_of, may_be_stuck)
        failures = session.testsfailed
        try:
            with self._watching_the_status():
                step.run()
        except pytest.exit.Exception as exit:
            print(exit.msg)
            if exit.returncode is not None or step.hook not in (closing.FINISH, closing.SUMMARY):
                self._set_status(pytest.ExitCode.INTERRUPTED if exit.returncode is None else exit.returncode)
        except SystemExit as exit:
            self._set_status(exit.code if isinstance(exit.code, int) else int(exit.code is not None))
        except BaseException as raised:
            error = raised
        self.end()
        if step.hook == closing.LOOP and session.testsfailed > failures:
            self._set_status(pytest.ExitCode.TESTS_FAILED)
        if error is not None:
            self._note_error(step, error, is_real=only_those_of is not None)

    def begin(self, name: str, only_those_of: Ending | None = None, may_be_stuck: str = "") -> None:
        self.step = name
        self._effects.withhold(only_those_of)
        if may_be_stuck:
            self._effects.processes.note_withheld(may_be_stuck)

    def end(self) -> None:
        self._effects.allow()
        if code := self._effects.processes.exit_code:
            text = f"{self.step} ended the process with exit status {code}\n{self._output()}"
            self._journal.add(Verdict(f"{self.step}, exit {code}", text, code))

    def conclude(self) -> None:
        """Record a bad status.

        Call it after the last of pytest's steps, since one may forgive what another has failed.
        """
        status = self._session.exitstatus
        if status not in (0, self._status) and self._set_by:
            who = self._set_by[-1].rpartition(", line ")[0]
            text = (
                f"{who} failed the session in this worker, with exit status {int(status)}\n{self._output()}"
            )
            self._journal.add(Verdict("; ".join(self._set_by), text, int(status)))

    def _set_status(self, status: int) -> None:
        self._session.exitstatus = status
        self._set_by.append(f"{self.step}, line 0")

    @contextlib.contextmanager
    def _watching_the_status(self) -> Iterator[None]:
        """Note each line that fails the session. One hook may do so for several reasons, which its lines tell apart."""

        def watch(session: object, name: str, value: Any) -> None:
            if name in ("exitstatus", "testsfailed") and value:
                self._set_by.append(f"{self.step}, line {sys._getframe(1).f_lineno}")  # noqa: SLF001
            object.__setattr__(session, name, value)

        kind: Any = type(self._session)
        kind.__setattr__ = watch
        try:
            yield
        finally:
            del kind.__setattr__

    def _note_error(self, step: Step, error: BaseException, is_real: bool) -> None:
        withheld = self._effects.processes.withheld
        if isinstance(error, KeyboardInterrupt | ProcessExit):
            return
        if step.is_python and (withheld or isinstance(error, CannotGoOn)):
            self._journal.add(
                CutShort(step.name, withheld or "it changes the world in a way that cannot be put off")
            )
        if isinstance(error, CannotGoOn):
            return
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == step.file]
        text = "".join([f"{step.name} raised an error in this worker\n", *traceback.format_exception(error)])
        place = f"{step.name}, {type(error).__name__} at {lines}"
        self._journal.add(Verdict(place, text + self._output(), 1, certain=is_real and not withheld))
