"""One supervised run, from the end of collection to the closing section. Runs in the main process."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from outlast._pytest.common.heap import CalmCollector
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import xdist as foreign
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.fork_server.server import RunWorker
from outlast._pytest.ipc.channel import Scratch
from outlast._pytest.main.collect import shared_fixtures as shared
from outlast._pytest.main.collect.fork_safety import Hazards
from outlast._pytest.main.history.recorder import Recorder
from outlast._pytest.main.history.resume import Resumer
from outlast._pytest.main.interrupts import Interrupts
from outlast._pytest.main.results import junit
from outlast._pytest.main.results.console import Console
from outlast._pytest.main.results.results import Results
from outlast._pytest.main.schedule import ordering, plan
from outlast._pytest.main.schedule.controller import Controller
from outlast._pytest.main.settings import Settings
from outlast._pytest.main.supervisor import Supervisor
from outlast._pytest.main.workers.launcher import Hiring
from outlast._pytest.main.workers.pool import Crew
from outlast._pytest.worker import isolation as isolate


@dataclass
class Collection:
    """What was seen while the suite was imported."""

    began: float
    path: list[str]
    hazards: Hazards
    randomness: Randomness
    collector: CalmCollector
    items: list[pytest.Item]  # in the order found


class WorkerError(Exception):
    """An internal error of pytest or a plugin, in a worker."""


class Run:
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        collection: Collection,
        adapters: Sequence[Adapter],
        console: Console,
    ) -> None:
        self._session, self._config, self._settings = session, session.config, settings
        self._collection, self._adapters, self._console = collection, adapters, console
        self._tests = plan.read_tests(session.items, settings, adapters)
        self._results = Results(session, adapters)
        self._interrupts = Interrupts()
        self._causes: list[tuple[str, str, str | None]] = []
        self._findings: list[str] = []

    def go(self) -> None:
        settings, results, collection = self._settings, self._results, self._collection
        shared.check_names(self._session)
        recorder = self._recorder()
        resumed = recorder.resume() if settings.resume else None
        finished = resumed.finished if resumed else {}
        tests = [test for test in self._tests if test not in finished]
        jobs = 1 if settings.stepwise else plan.count_workers(settings, len(tests))
        may_reorder = bool(recorder.known) and not ordering.is_chosen(
            self._config, collection.items, self._session.items
        )
        the_plan = plan.make_plan(tests, settings, jobs, recorder.known, may_reorder)
        hiring = Hiring(self._session, settings, jobs, self._adapters, collection.randomness, collection.path)
        if resumed:
            self._console.notice(resumed.notice)
            hiring.number = resumed.workers

        whole = False
        with (
            self._interrupts,
            contextlib.ExitStack() as after_the_crew,
            self._crew(hiring, jobs, [test.item for test in tests]) as crew,
        ):
            parts = (crew, hiring, self._interrupts, results, recorder, self._console, self._adapters)
            supervisor = Supervisor(self._session, settings, the_plan, *parts)
            recorder.begin(jobs, len(self._tests), lambda: results.errors)
            after_the_crew.callback(lambda: recorder.close(whole, self._causes))
            if resumed:
                supervisor.take_up(resumed)
            Controller(
                crew,
                supervisor,
                the_plan.pool,
                retry_at_once=supervisor.retry_at_once,
                fresh_retries=settings.diagnose,
            ).run(the_plan.units)
            if settings.diagnose and results.troubled and not supervisor.halt:
                recorder.write()
                self._diagnose(crew, hiring, supervisor)
            whole = not self._interrupts.received and (
                not supervisor.halt or supervisor.halt.kind in ("stop", "fail")
            )
        self._summarise(crew, supervisor, resumed=bool(finished))
        self._conclude(supervisor)

    def record_failed_collection(self) -> None:
        """Or else a report would show the run before this one, which may have passed, as the latest."""
        recorder = self._recorder()
        recorder.begin(0, len(self._tests), lambda: self._results.errors)
        recorder.close(whole=True, causes=[])

    def _recorder(self) -> Recorder:
        wrapped = bool(self._settings.runner_prefix)
        resumer = Resumer(self._session, self._tests, self._collection.began, wrapped)
        return Recorder(self._state_folder, resumer, self._console.notice)

    def _state_folder(self) -> Path | None:
        cache = getattr(self._config, "cache", None)
        return self._settings.state or (cache.mkdir("outlast") if cache else None)

    # Starting

    @contextlib.contextmanager
    def _crew(self, hiring: Hiring, jobs: int, items: Sequence[pytest.Item]) -> Iterator[Crew]:
        settings, hazards = self._settings, self._collection.hazards
        automatic = settings.start == "auto" and not settings.runner_prefix
        slots = max(jobs, 2 * settings.diagnose)
        why = self._reason_to_spawn(jobs)
        if why and settings.share_fixtures:
            raise shared.refuse_with_spawn(why, automatic)

        def prepare() -> RunWorker:
            self._collection.collector.restore()
            return hiring.prepare_template(scratch, self._interrupts)

        with contextlib.ExitStack() as stack:
            unused = stack.enter_context(
                shared.shared_fixtures(
                    items, settings.share_fixtures, hazards, self._interrupts, self._results.add_error
                )
            )
            for name in unused:
                self._console.notice(
                    f"{name} is not shared: no test to run has it as a fixture argument", routine=True
                )
            self._collection.randomness.collected()
            isolate.freeze_heap()
            try:
                folder = Path(tempfile.mkdtemp(prefix="outlast-")).resolve()
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                scratch = Scratch.create(folder, slots)
                stack.callback(os.close, scratch.bell)
                crew = stack.enter_context(
                    contextlib.closing(Crew(settings, scratch, prepare, self._interrupts))
                )
                crew.make_berths(slots)
            except OSError as error:
                raise pytest.UsageError(f"outlast cannot start {jobs} workers: {error}") from None
            why = why or (hazards.native() if automatic else None)
            if why and settings.share_fixtures:
                raise shared.refuse_with_spawn(why, automatic)
            if why:
                hiring.spawn_from_now_on(scratch)
            self._announce(jobs, why, automatic)
            yield crew

    def _reason_to_spawn(self, jobs: int) -> str | None:
        settings, hazards = self._settings, self._collection.hazards
        if settings.runner_prefix:
            return "--outlast-runner-prefix asks for it"
        if settings.start != "auto":
            return "--outlast-start asks for it" if settings.start == "spawn" else None
        for variable, module in hazards.readers.items():
            if jobs > 1 or variable != foreign.WORKER:
                return f"{module} reads {variable} before the workers start"
        return hazards.python_thread()

    def _announce(self, jobs: int, why_spawn: str | None, automatic: bool) -> None:
        workers = f"{jobs} worker{'s' * (jobs > 1)}"
        if why_spawn and automatic:
            self._console.notice(f"{workers}, spawned because a fork is unsafe: {why_spawn}")
        else:
            self._console.notice(f"{workers}, {'spawned' if why_spawn else 'forked'}", routine=True)
        if jobs > 1 and (terminal := self._console.terminal):
            terminal.showfspath = False  # results from several files come mixed

    # Ending

    def _diagnose(self, crew: Crew, hiring: Hiring, supervisor: Supervisor) -> None:
        from outlast._pytest.main.diagnose import reproduce
        from outlast._pytest.main.diagnose.experiments import Diagnosis

        troubled = self._results.troubled
        self._console.notice(f"diagnosing {len(troubled)} failure{'s' * (len(troubled) > 1)}")
        diagnosis = Diagnosis(
            crew, hiring, self._interrupts, supervisor.attempts, self._settings.diagnose_budget
        )
        # Those that need experiments come last, and share the time among themselves.
        for done, (test, (attempts, testcase)) in enumerate(
            sorted(troubled.items(), key=lambda pair: pair[1].flaky)
        ):
            finding = diagnosis.explain(attempts, len(troubled) - done)
            culprit = finding.culprits[-1].item.nodeid if finding.culprits else None
            self._causes.append((test.key, finding.cause, culprit))
            self._findings += reproduce.describe(self._config, self._settings, self._adapters, test, finding)
            if testcase is not None:
                junit.add_property(testcase, "outlast.cause", finding.cause)
                if culprit:
                    junit.add_property(testcase, "outlast.culprit", culprit)

    def _summarise(self, crew: Crew, supervisor: Supervisor, resumed: bool) -> None:
        results, say = self._results, self._console.close_with
        for test, troubled in results.troubled.items():
            if troubled.flaky:
                first, last = troubled.attempts[0], troubled.attempts[-1]
                say(
                    f"FLAKY {test.item.nodeid} - passed on attempt {last.number}, after: {first.reason}",
                    yellow=True,
                )
        for line in self._findings:
            say(line)
        for test in results.interrupted:
            say(f"INTERRUPTED {test.item.nodeid}", red=True)
        not_run = len(self._tests) - results.reported - len(set(results.interrupted) - set(results.troubled))
        if not_run:
            stopped = bool(self._interrupts.received or supervisor.halt)
            say(f"not run: {not_run} test{'s' * (not_run > 1)}", routine=not stopped, yellow=True)
        for line in crew.strays:
            say(f"stray process: {line}", yellow=True)
        whole = not (not_run or results.interrupted or resumed or supervisor.lost_a_worker)
        for adapter in self._adapters:
            if remark := adapter.finish(whole):
                say(remark, yellow=True)
        for line in supervisor.costs.lines():
            say(line, routine=True)
        if self._settings.fail_on_flaky and any(troubled.flaky for troubled in results.troubled.values()):
            self._session.testsfailed += 1
            say("--outlast-fail-on-flaky fails this run", red=True)

    def _conclude(self, supervisor: Supervisor) -> None:
        """End as pytest's own loop would."""
        session, halt = self._session, supervisor.halt
        if self._interrupts.received:
            raise session.Interrupted(f"stopped by {self._interrupts.received[0].name}")
        match halt:
            case ("exit", message, code):
                pytest.exit(message, code)
            case ("interrupt", message, _):
                raise session.Interrupted(message or "KeyboardInterrupt in a worker")
            case ("usage", message, _):
                raise pytest.UsageError(message)
            case ("internal", message, _):
                raise WorkerError(f"in a worker:\n{message}")
            case ("barren", message, _):
                self._results.add_error("workers", message)
                session.shouldfail = "stopping, since no worker gets as far as a test"
            case ("fail", message, _):
                session.shouldfail = session.shouldfail or message or True
            case ("stop", message, _):
                session.shouldstop = session.shouldstop or message
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
