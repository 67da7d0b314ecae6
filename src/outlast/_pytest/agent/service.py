"""An agent's work once it has collected: this machine's part of the run, from `Ready` to `Finished`."""

import contextlib
import math
from typing import TYPE_CHECKING

import pytest

from outlast._ledger.results import Offer
from outlast._pytest.agent.executor import DealtExecutor
from outlast._pytest.agent.line import Line
from outlast._pytest.common import heap
from outlast._pytest.compat import plugins
from outlast._pytest.compat.xdist_nodes import Node, Nodes
from outlast._pytest.engine import agent_messages as m
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.collect import markers
from outlast._pytest.engine.collect.collection import Collection
from outlast._pytest.engine.machine import ThisMachine
from outlast._pytest.engine.model import Attempt
from outlast._pytest.engine.schedule.executor import Stop
from outlast._pytest.engine.settings import Settings
from outlast._pytest.engine.stopping import StopReasons
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.ipc.messages import StopKind, StopRequest
from outlast._scheduler.model import Outcome

if TYPE_CHECKING:
    from outlast._pytest.engine.affected.affected import Affected

# Slurm, or a shutdown, signals a machine's processes one by one. This long is left for the agent's own turn to come.
_TIME_FOR_A_SWEEP = 0.5
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGHUP")


class _AgentNodes(Nodes):
    """xdist's hooks for the controller are the main process's to call."""

    def __init__(self, session: pytest.Session, line: Line, invocation: m.Invocation) -> None:
        super().__init__(session)
        self._line, self._invocation = line, invocation

    def set_up(self, workers: int) -> None:
        self._workers = workers * self._invocation.machines

    def configure(self, worker: int, slot: int) -> Node:
        given = self._invocation
        node = self.of(worker, m.in_the_run(slot, given.number, given.machines))
        node.workerinput["mainargv"] = given.argv
        if given.plugins_configure_workers:
            self._line.post(m.ConfigureWorker(worker, slot))
            node.gateway.spec.env, node.workerinput = self._line.wait_for(m.WorkerConfigured)
            self._line.go_busy()  # in a diagnosis, nothing listens again for a long time
        node.workerinput["workercount"] = self._workers
        return node


class Service:
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        collection: Collection,
        line: Line,
        invocation: m.Invocation,
    ) -> None:
        self._line, self._settings, self._witness = line, settings, collection.witness
        self._adapters = plugins.in_use(session.config)
        self._tests = markers.read_tests(session.items, settings, self._adapters)
        line.language.learn(self._tests)
        self._root, self._main_root = f"{session.config.rootpath}/", f"{invocation.root}/"
        self._events = events = ev.Events()
        self._stopping = StopReasons(session, events, line.interrupts, math.inf)
        nodes = _AgentNodes(session, line, invocation)
        suite = CollectedSuite(session, settings, collection, self._adapters, nodes)
        self._machine = ThisMachine(suite, events, self._stopping)
        for kind in (ev.WorkerStarted, ev.RetryStarted, ev.ErrorOutsideTests, ev.ProcessLeaked, ev.Notice):
            events.on(kind, line.post)
        events.on(StopRequest, self._post_request)
        events.on(ev.AttemptEnded, lambda event: self._post_attempt(event.attempt))
        events.on(ev.WorkerExited, self._post_exit)
        events.on(ev.Tick, lambda _: heap.freeze())

    def _obey(self, order: Stop | m.Failures) -> None:
        if isinstance(order, Stop):
            self._stopping.order(order)
        else:
            self._machine.announce_failures(order.total)

    def serve(self, suite: m.Suite) -> None:
        line, machine = self._line, self._machine
        affected = self._select(suite.offer) if suite.offer else None
        with contextlib.closing(machine):
            units = machine.plan(self._tests[: suite.planned], suite.known, may_reorder=False)
            with line.interrupts, machine.started(0):
                machine.pool.wake_on(line.connection.fileno())
                line.post(m.Ready(machine.jobs, machine.forks))
                dealt = DealtExecutor(line, units, self._events, self._obey, self._settings.retry_at_once)
                if affected:
                    dealt.reuse(affected.reused, affected.reasons if self._settings.why else {})
                machine.serve(self._events.emit, dealt.around)
                dealt.give_back_the_rest()
                machine.pool.wake_on(None)
                self._answer_requests()
            if affected and (learned := affected.learned()):
                line.post(learned)
            line.post(m.Finished())
            line.go_busy()

    def _select(self, offer: Offer) -> "Affected":
        from outlast._pytest.engine.affected.affected import Affected

        assert self._witness is not None
        self._witness.variables.take_as("PYTHONHASHSEED", offer.hash_seed)
        affected = Affected(self._witness, self._tests, offer.stored, offer.old_texts.get, self._events)
        affected.select(offer.must_run, offer.obstacle)
        affected.record()
        return affected

    def _answer_requests(self) -> None:
        line, machine = self._line, self._machine
        while True:
            request = line.wait_for(object)
            line.go_busy()
            match request:
                case m.Deal():  # it crossed our own request for a stop
                    line.post(m.GivenBack([self._tests[place] for place in request.places]))
                case m.RunAgain():
                    line.post(m.RanAgain(machine.run_again(request.tests)))
                case m.Explain():
                    for test, finding in machine.explain(*request):
                        line.post(m.Explained(test, finding))
                        line.go_busy()
                case m.Finish():
                    return

    def _post_attempt(self, attempt: Attempt) -> None:
        if attempt.outcome is Outcome.LOST and any(name in str(attempt.reports) for name in _FROM_OUTSIDE):
            self._line.hold(_TIME_FOR_A_SWEEP)
        if attempt.details:
            attempt.details.files = list(map(self._as_in_main, attempt.details.files))
        self._line.post(attempt)

    def _post_request(self, request: StopRequest) -> None:
        if request.kind is StopKind.INTERRUPT and not self._stopping.ordered:
            self._line.hold(_TIME_FOR_A_SWEEP)
        self._line.post(request)

    def _post_exit(self, event: ev.WorkerExited) -> None:
        for adapter in self._adapters:
            if data := adapter.for_main_machine(self._machine.pool.scratch, event.slot, self._as_in_main):
                self._line.post(m.PluginData(adapter.name, data))
        if event.last_message:  # its trace is of use only here
            event = event._replace(last_message=event.last_message._replace(trace=None))
        self._line.post(event)

    def _as_in_main(self, path: str) -> str:
        return self._main_root + path.removeprefix(self._root) if path.startswith(self._root) else path
