"""The other machines, as a run sees them: what `ThisMachine` is to a run on one."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from outlast._ledger.history import Known
from outlast._ledger.results import Offer
from outlast._pytest.engine import agent_messages as m
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Finding, Test
from outlast._pytest.engine.schedule import plan
from outlast._pytest.engine.stopping import StopReasons
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.inputs.file_uses import FILE_USES
from outlast._pytest.ipc.messages import StopRequest
from outlast._pytest.ipc.scratch import Scratch
from outlast._pytest.main.machines.controller import PATIENCE, RemoteController
from outlast._pytest.main.machines.launch import Launched, flags_for
from outlast._pytest.main.machines.pool import MachinePool, MachineProxy, News, State
from outlast._scheduler.model import Unit
from outlast._system.grouping import grouped_by
from outlast._system.quantities import counted

# For a machine that is still collecting when the work is done. It may have found tests that nobody has run.
_TIME_TO_CATCH_UP = 3.0
_TIME_TO_EXIT = 30.0  # for an agent's own closing hooks and threads, once its workers have gone


class RemoteMachines:
    def __init__(
        self,
        suite: CollectedSuite,
        tests: Sequence[Test],
        launched: Launched,
        events: ev.Events,
        stopping: StopReasons,
        offer: Offer | None,
    ) -> None:
        """`tests` are all of the run's, those that a resumed run has finished too."""
        self._events, self._stopping, self._offer = events, stopping, offer
        self._suite, self._launched, self._tests = suite, launched, tests
        self.jobs = launched.jobs
        self._failures = 0

    def plan(self, tests: list[Test], known: Mapping[str, Known], may_reorder: bool) -> list[Unit[Test]]:
        """Puts the tests in order. What each needs of a machine is for that machine's agent to work out."""
        jobs = 1 if self._suite.settings.stepwise else self.jobs
        units = plan.make_order(tests, self._suite.settings, jobs, known, may_reorder)
        ordered = list(dict.fromkeys([*(unit.payload for unit in units), *self._tests]))
        self._launched.language.learn(ordered)
        session, options = self._suite.session, vars(self._suite.session.config.option)
        deselected = [item.nodeid for item in set(self._suite.collection.items) - set(session.items)]
        self._packed = m.Suite(
            [test.item.nodeid for test in ordered],
            planned=len(units),
            deselected=None if options.get("lf") else deselected,
            errors=session.testsfailed,
            known={test.key: known[test.key] for test in tests if test.key in known},
            offer=self._offer,
            journal=session.config.stash[FILE_USES].journal,
        ).pack()
        return units

    @contextlib.contextmanager
    def started(self, earlier_workers: int) -> Iterator[Scratch | None]:
        self._pool = MachinePool(
            self._launched,
            self._packed,
            earlier_workers,
            self._suite.nodes,
            self._suite.adapters,
            self._events,
        )
        count = len(self._pool.machines)
        self._events.emit(ev.Notice(counted(count, "machine"), routine=True))
        yield None
        self._finish()

    @property
    def forks(self) -> bool:
        return any(machine.forks for machine in self._pool.machines)

    def announce_failures(self, count: int) -> None:
        if count != self._failures and self._suite.settings.retry_at_once:
            self._failures = count
            for machine in self._pool.those(State.JOINED):
                self._pool.send(machine, m.Failures(count))

    def run(self, units: Sequence[Unit[Test]], emit: Callable[[object], None]) -> None:
        suite, places = self._suite, self._launched.language.places
        RemoteController(self._pool, places, suite.settings, emit, self._stopping.must_stop).run(units)

    def _listen(self, wanted: Callable[[], object]) -> Iterator[tuple[MachineProxy, News]]:
        """Yields the machines' news for as long as `wanted` is true. It is for after the tests have been dealt."""
        give_up_at = math.inf
        while wanted() and time.monotonic() < give_up_at:
            for machine, news in self._pool.poll():
                if isinstance(news, StopRequest):
                    self._events.emit(news)
                else:
                    yield machine, news
            self._events.emit(ev.Tick(list))
            if (how := self._stopping.must_stop()) in PATIENCE:
                give_up_at = min(give_up_at, time.monotonic() + PATIENCE[how])

    def run_again(self, tests: list[Test]) -> list[Attempt]:
        while not self._stopping.must_stop() and (joined := self._pool.those(State.JOINED)):
            self._pool.send(chosen := joined[0], m.RunAgain(tests))
            for _, news in self._listen(
                lambda: chosen.state is State.JOINED and not self._stopping.interrupts.received
            ):
                if isinstance(news, m.RanAgain):
                    return news.attempts
        if not self._stopping.must_stop():
            self._events.emit(
                ev.ErrorOutsideTests("machines", f"none is left to run the group of {tests[0]} again")
            )
        return []

    def explain(
        self, failures: Sequence[Sequence[Attempt]], attempts: Sequence[Attempt]
    ) -> Iterator[tuple[Test, Finding]]:
        """Each machine explains its own failures, and all do so at once."""
        ran_there = grouped_by(map(_without_reports, attempts), lambda attempt: attempt.machine)
        asked: dict[Test, MachineProxy] = {}
        for machine in self._pool.those(State.JOINED):
            if own := [each for each in failures if each[0].machine == machine.name]:
                asked |= {each[0].test: machine for each in own}
                there = [
                    [_without_reports(one) for one in each if one.machine == machine.name] for each in own
                ]
                self._pool.send(machine, m.Explain(there, ran_there[machine.name]))

        def wanted() -> bool:
            return not self._stopping.interrupts.received and any(
                each.state is State.JOINED for each in asked.values()
            )

        findings: dict[Test, Finding] = {}
        for machine, news in self._listen(wanted):
            if isinstance(news, m.Explained) and news.test in asked:
                del asked[news.test]
                flags = flags_for(machine.target, machine.name.partition(" #")[0])
                findings[news.test] = news.finding._replace(machine=machine.name, flags=flags)
        for machine in set(asked.values()):  # it is in an experiment, and hears nothing
            if machine.state is State.JOINED:
                self._pool.drop(machine, "it was stopped in a diagnosis")
        why = (
            "the run was stopped"
            if self._stopping.interrupts.received
            else "its machine is no longer in the run"
        )
        for first, *_ in failures:
            yield (
                first.test,
                findings.get(first.test) or Finding("unexplained", remark=why, machine=first.machine),
            )

    def _finish(self) -> None:
        pool = self._pool
        catch_up_by = 0 if self._stopping.must_stop() else time.monotonic() + _TIME_TO_CATCH_UP

        def wanted() -> object:
            collecting = time.monotonic() < catch_up_by and pool.those(State.COLLECTING)
            return collecting or pool.those(State.JOINED)

        for machine in pool.those(State.JOINED):
            pool.send(machine, m.Finish())
        for machine, news in self._listen(wanted):
            if isinstance(news, m.Ready):
                pool.send(machine, m.Finish())
        for machine in pool.those(State.JOINED):
            pool.drop(machine, "it did not stop when told to")
        late = pool.those(State.STARTING, State.COLLECTING)
        for machine in late:
            pool.cancel(machine)
        exit_by = time.monotonic() + _TIME_TO_EXIT
        for _ in self._listen(lambda: time.monotonic() < exit_by and pool.those(State.FINISHED)):
            pass
        if late:
            self._events.emit(ev.MachinesUnused([machine.name for machine in late]))

    def close(self) -> None:
        self._launched.agents.close()


def _without_reports(attempt: Attempt) -> Attempt:
    return dataclasses.replace(attempt, reports=[], details=None)
