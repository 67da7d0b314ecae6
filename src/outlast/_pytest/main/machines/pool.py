"""The machines of a run: who has joined and who has gone, and their news in the run's own numbers."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from outlast._ledger.results import Learned
from outlast._pytest.common.output import flush_streams
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.compat.xdist_nodes import Nodes
from outlast._pytest.engine import agent_messages as m
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.ipc.messages import ExitReason, StopKind, StopRequest
from outlast._pytest.main.machines.launch import Launched, Target
from outlast._remote import client
from outlast._scheduler.model import Outcome, Unit
from outlast._system import debug_log

_ROUND = 0.1
_KEPT = 4000  # characters of what a machine has printed
_FIRST_WORD_ON_WAITING = 5.0  # seconds
_FEW = 8  # machines, whose routine notices are worth a line each


class State(Enum):
    STARTING = auto()  # queued, or connecting
    COLLECTING = auto()
    JOINED = auto()
    FINISHED = auto()  # all is said, and it is on its way out
    GONE = auto()


class MachineProxy:
    def __init__(self, number: int, target: Target) -> None:
        self.number, self.target, self.name = number, target, target.engine.name
        self.agent = number
        self.state = State.STARTING
        self.earlier_workers = self.last_worker = 0  # in its own numbers
        self.jobs, self.forks = 0, False
        self.held: dict[Test, Unit[Test]] = {}
        self.running: list[ev.Running] = []  # when it last said
        self.workers: dict[int, int] = {}  # the slot of each that is alive
        self.printed = ""


class Gone(NamedTuple):
    why: str
    had_joined: bool
    mid_test: bool = False  # a test may be the cause


News = m.Ready | Attempt | m.GivenBack | ev.RetryStarted | StopRequest | m.RanAgain | m.Explained | Gone


class MachinePool:
    def __init__(
        self,
        launched: Launched,
        suite: m.PackedSuite,
        earlier_workers: int,
        nodes: Nodes,
        adapters: Sequence[Adapter],
        events: ev.Events,
    ) -> None:
        self.machines = [MachineProxy(*each) for each in enumerate(launched.targets)]
        self._by_agent = dict(enumerate(self.machines))
        self._start = launched.start
        self.reasons: list[str] = []  # why machines have gone
        self._agents, self._suite, self._earlier_workers = launched.agents, suite, earlier_workers
        self._nodes, self._emit = nodes, events.emit
        self._adapters = {adapter.name: adapter for adapter in adapters}
        self._began, self._next_word = time.monotonic(), _FIRST_WORD_ON_WAITING
        self._notices: set[str] = set()
        self._log = debug_log.logger("machines")

    def those(self, *states: State) -> list[MachineProxy]:
        return [machine for machine in self.machines if machine.state in states]

    def send(self, machine: MachineProxy, message: object) -> None:
        self._agents.send(machine.agent, message)

    def restart(self, gone: MachineProxy) -> None:
        self._emit(ev.Notice(f"starting {gone.name} again"))
        machine = self.machines[gone.number] = MachineProxy(gone.number, gone.target)
        machine.earlier_workers = gone.earlier_workers + gone.last_worker
        machine.agent = self._start(machine.number)
        self._by_agent[machine.agent] = machine

    def poll(self) -> Iterator[tuple[MachineProxy, News]]:
        """Wait a moment, then yield what has happened. What concerns no scheduling is emitted from here."""
        for number, event in self._agents.receive(_ROUND):
            machine = self._by_agent[number]
            if isinstance(event, client.Received):
                # Anything but a list is reported as a message that was not asked for.
                batch = event.message if isinstance(event.message, list) else [None]
                for message in batch:
                    if machine.state is not State.GONE and (news := self._hear(machine, message)) is not None:
                        yield machine, news
                continue
            if self._log:
                self._log("%s: %.500r", machine.name, event)
            if isinstance(event, client.Answered):
                self._greet(machine, event.name)
            elif isinstance(event, client.Printed):
                machine.printed = (machine.printed + event.text)[-_KEPT:]
                if machine.state in (State.JOINED, State.FINISHED):
                    _show(event.text)
            elif machine.state is State.FINISHED:
                machine.state = State.GONE
            else:
                printed = "" if machine.state is State.STARTING else machine.printed
                yield machine, self.drop(machine, f"{event.why}\n{printed}".strip())._replace(mid_test=True)
        self._say_why_waiting()

    def _greet(self, machine: MachineProxy, name: str) -> None:
        if machine.target.engine.names_itself:
            taken = {other.name for other in self.machines}
            names = itertools.chain([name], (f"{name} #{number}" for number in itertools.count(2)))
            machine.name = next(each for each in names if each not in taken)
        machine.state, machine.printed = State.COLLECTING, ""
        self.send(machine, self._suite)

    def _say_why_waiting(self) -> None:
        if (waited := time.monotonic() - self._began) > self._next_word:
            self._next_word = waited + min(3 * waited, 600)
            if not self.those(State.JOINED, State.COLLECTING) and (queued := self.those(State.STARTING)):
                remark = queued[0].printed.strip().rpartition("\n")[2]
                self._emit(ev.Notice(f"waiting for {queued[0].name}: {remark}".removesuffix(": ")))

    def _hear(self, machine: MachineProxy, message: Any) -> News | None:
        match message:
            case Attempt(test=Test(), outcome=Outcome()) if message.test in machine.held:
                return self._place(machine, message)
            case m.InFlight():
                now = time.monotonic()
                machine.running = [
                    each._replace(
                        worker=self._worker(machine, each.worker),
                        since=now - each.since,
                        slot=self._slot(machine, each.slot),
                        pid=0,
                        is_at_a_prompt=False,
                        machine=machine.name,
                    )
                    for each in message.running
                ]
            case m.GivenBack() if all(test in machine.held for test in message.tests):
                return message
            case ev.WorkerStarted():
                number, slot = self._worker(machine, message.number), self._slot(machine, message.slot)
                machine.workers[number], machine.last_worker = slot, message.number
                self._nodes.of(number, slot).on_machine(machine.name)
                self._emit(ev.WorkerStarted(number, slot))
            case ev.WorkerExited() if (number := self._worker(machine, message.number)) in machine.workers:
                self._emit(message._replace(number=number, slot=machine.workers.pop(number)))
            case m.ConfigureWorker():
                number, slot = self._worker(machine, message.number), self._slot(machine, message.slot)
                node = self._nodes.configure(number, slot)
                self.send(machine, m.WorkerConfigured(node.gateway.spec.env, node.workerinput))
            case Learned():
                self._emit(message)
            case m.PluginData():
                if adapter := self._adapters.get(message.adapter):
                    adapter.receive_from_machine(message.data)
            case ev.ErrorOutsideTests():
                self._emit(message._replace(subject=f"{message.subject} on {machine.name}"))
            case ev.ProcessLeaked():
                self._emit(ev.ProcessLeaked(f"{message.text}, on {machine.name}"))
            case ev.Notice():
                if len(self.machines) <= _FEW or not (message.routine or message.text in self._notices):
                    self._notices.add(message.text)
                    self._emit(message._replace(text=f"{machine.name}: {message.text}"))
            case m.Ready(jobs=int()) if machine.state is State.COLLECTING and message.jobs > 0:
                machine.state, machine.printed = State.JOINED, ""
                machine.jobs, machine.forks = message
                self._emit(ev.MachineJoined(machine.name, machine.jobs))
                return message
            case m.Differs():
                self._emit(ev.ErrorOutsideTests(f"collection on {machine.name}", message.text))
                return self.drop(machine, message.text)
            case StopRequest(kind=StopKind.NO_WORKER):
                return self.drop(machine, message.message)
            case m.RanAgain():
                return m.RanAgain([self._place(machine, attempt) for attempt in message.attempts])
            case StopRequest() | ev.RetryStarted() | m.Explained():
                return message
            case m.Finished() if not machine.held:
                machine.state = State.FINISHED
            case _:
                return self.drop(machine, f"it sent what was not asked for: {message!r:.200}")
        return None

    def _place(self, machine: MachineProxy, attempt: Attempt) -> Attempt:
        if not attempt.reused:
            attempt.worker = self._worker(machine, attempt.worker)
            attempt.slot, attempt.machine = self._slot(machine, attempt.slot), machine.name
        return attempt

    def _slot(self, machine: MachineProxy, slot: int) -> int:
        return m.in_the_run(slot, machine.number, len(self.machines))

    def _worker(self, machine: MachineProxy, number: int) -> int:
        return self._earlier_workers + 1 + self._slot(machine, machine.earlier_workers + number - 1)

    def cancel(self, machine: MachineProxy) -> None:
        """Ends a machine's agent if it has not ended. Nothing more is heard of it."""
        machine.state = State.GONE
        self._agents.end(machine.agent)

    def drop(self, machine: MachineProxy, why: str) -> Gone:
        """Cancel a machine that the run still wanted."""
        gone = Gone(why, had_joined=machine.state is State.JOINED)
        self.cancel(machine)
        self.reasons.append(f"{machine.name}: {why}")
        self._emit(ev.MachineLost(machine.name, why, gone.had_joined, len(machine.held)))
        for number, slot in machine.workers.items():
            self._emit(ev.WorkerExited(number, slot, ExitReason.CRASH, None))
        return gone


def _show(text: str) -> None:
    """Prints an agent's output where a worker on this machine would have printed it, as under -s."""
    flush_streams()
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as stdout:
        stdout.write(text.encode(errors="replace"))
