"""The ssh back end: which of a partition's hosts are up, and which command goes to which."""

import asyncio
import itertools
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from outlast._campaign.backends.interface import BackendServices, Command, Ending, Progress
from outlast._campaign.backends.ssh import messages
from outlast._campaign.backends.ssh.job import Job
from outlast._campaign.config.spec import Partition
from outlast._remote import client, engines, supervisor
from outlast._system import processes
from outlast._system.errors import Unreachable

_AGENT = ["-P", "-m", f"{__package__}.agent"]
_LOST_AFTER = 30.0
_TIME_TO_ANSWER = 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_PAUSE_AFTER_REFUSAL = 3600.0  # a few failed logins within minutes may lock the account
_LOSSES_IN_A_ROW = 3  # of hosts under one cell, after which that counts as the cell's doing
_WAITING = "waiting for a host"


class SshBackend:
    def __init__(self, services: BackendServices) -> None:
        self._services = services
        self._partitions: dict[int, Hosts] = {}  # by the `id` of each

    def missing(self) -> str | None:
        return None if shutil.which("ssh") else "ssh not found on PATH; install OpenSSH's client"

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        if (key := id(command.partition)) not in self._partitions:
            self._partitions[key] = Hosts(command.partition, self._services)
        return await self._partitions[key].run(command, report)

    def cancel(self, token: str) -> None:
        for hosts in self._partitions.values():
            hosts.cancel(token)

    async def close(self) -> None:
        for hosts in self._partitions.values():
            hosts.close()


@dataclass(eq=False)
class _Machine:
    engine: engines.Engine
    slots: int
    jobs: dict[int, Job] = field(default_factory=dict)  # by slot
    number: int | None = None  # of its connection, while it has one
    ready: bool = False
    resting: bool = False  # until it is tried again
    pause: float = _FIRST_PAUSE
    trouble: str = ""  # why it is down
    printed: str = ""

    def has_room(self, command: Command) -> bool:
        alone = command.exclusive or any(job.command.exclusive for job in self.jobs.values())
        return self.ready and len(self.jobs) < (1 if alone else self.slots)


class Hosts:
    """A partition's hosts. Commands start in the order of arrival, so none that wants a whole host starves."""

    def __init__(self, partition: Partition, services: BackendServices) -> None:
        self._partition, self._services, self._loop = partition, services, asyncio.get_running_loop()
        self._machines = [
            _Machine(engines.ssh(shlex.split(host), partition.python or sys.executable), slots)
            for host, slots in partition.host_slots.items()
        ]
        self._agents: client.Agents | None = None
        self._numbers = itertools.count()
        self._jobs: dict[str, Job] = {}
        self._waiting: list[Job] = []
        self._losses: Counter[str] = Counter()  # by cell
        self._last_up: float | None = None

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        job = self._jobs[command.token] = Job(command, report)
        self._waiting.append(job)
        try:
            self._deal()
            if job in self._waiting:
                report(Progress(None, _WAITING))
            return await job.ending
        finally:
            del self._jobs[command.token]

    def cancel(self, token: str) -> None:
        if job := self._jobs.get(token):
            machine = next((each for each in self._machines if job in each.jobs.values()), None)
            if machine:
                self._send(machine, messages.Cancel(token))
            if job in self._waiting:
                self._waiting.remove(job)
            self._loop.call_later(processes.GRACE + 2 if machine else 0, job.end, Ending("cancelled"))

    def close(self) -> None:
        if self._agents:
            self._loop.remove_reader(self._agents.fileno())
            self._agents.close(wait=False)
            self._agents = None

    def _deal(self) -> None:
        self._waiting = [job for job in self._waiting if not job.ending.done()]
        while self._waiting:
            for machine in self._machines:
                if machine.number is None and not machine.resting:
                    self._connect(machine)
            if not (free := [each for each in self._machines if each.has_room(self._waiting[0].command)]):
                return
            job, machine = self._waiting.pop(0), min(free, key=lambda each: len(each.jobs) / each.slots)
            slot = next(each for each in itertools.count() if each not in machine.jobs)
            machine.jobs[slot] = job
            job.report(Progress(None, None))
            job.store(messages.Wrote(job.command.token, "log", b""))
            self._send(machine, job.order(self._services.home, machine.engine.name, slot))

    # Connections

    def _start_relay(self, locks: Sequence[int]) -> int:
        lost_after = self._partition.lost_after or _LOST_AFTER
        self._agents = client.Agents(messages.CODEC, lost_after, len(self._machines), locks)
        self._loop.add_reader(self._agents.fileno(), self._receive)
        return self._agents.pid

    def _connect(self, machine: _Machine) -> None:
        if self._agents is None:
            self._services.start_helper(self._start_relay)
        assert self._agents
        number = machine.number = next(self._numbers)
        machine.printed = ""
        self._agents.start(number, machine.engine, _AGENT, self._partition.folder or self._services.home, {})

        def give_up() -> None:
            if machine.number == number and not machine.ready:
                self._lose(machine, f"it gave no answer in {_TIME_TO_ANSWER:g}s")

        self._loop.call_later(_TIME_TO_ANSWER, give_up)

    def _send(self, machine: _Machine, message: messages.Start | messages.Cancel) -> None:
        if self._agents and machine.number is not None:
            self._agents.send(machine.number, message)

    def _receive(self) -> None:
        assert self._agents
        for number, event in self._agents.receive(0):
            machine = next(each for each in self._machines if each.number == number)
            if isinstance(event, client.Printed) and not event.by_engine:
                machine.printed = (machine.printed + event.text)[-1000:]
            elif isinstance(event, client.Ended):
                self._lose(machine, f"{event.why}\n{machine.printed}")
            elif isinstance(event, client.Received):
                try:
                    self._take(machine, event.message)
                except ValueError as error:
                    self._lose(machine, f"it sent something that is no message ({error})")
        if self._agents.relay_died:
            self.close()
        self._deal()

    def _take(self, machine: _Machine, message: object) -> None:
        if isinstance(message, messages.Ready):
            machine.ready = True
            return
        if isinstance(message, messages.Said):
            self._services.warn(f"{machine.engine.name}: {message.warning}")
            return
        if not isinstance(message, messages.Wrote | messages.Finished):
            raise ValueError(f"{message!r:.200}")
        for slot, job in list(machine.jobs.items()):
            if job.command.token != message.token:
                continue
            if isinstance(message, messages.Wrote):
                job.store(message)
                continue
            del machine.jobs[slot]
            del self._losses[job.command.env["OUTLAST_CELL"]]
            machine.pause, machine.trouble, self._last_up = _FIRST_PAUSE, "", self._loop.time()
            job.end(message.ending)

    def _lose(self, machine: _Machine, why: str) -> None:
        if self._agents and machine.number is not None:
            self._agents.end(machine.number)
        name, why = machine.engine.name, "; ".join(filter(None, map(str.strip, why.splitlines())))[-600:]
        refused = not machine.ready and engines.was_refused(why)
        if refused:
            self._services.warn(f"host {name} refused the login, and is left alone for an hour: {why}")
        elif not machine.trouble:
            self._services.warn(f"host {name} is down, and will be tried again: {why}")
        if machine.jobs and messages.UNSHARED not in why:
            self._last_up = self._loop.time()
        for job in machine.jobs.values():
            self._losses[cell := job.command.env["OUTLAST_CELL"]] += messages.UNSHARED not in why
            ending = Ending("cancelled", f"host {name} went down")
            if self._losses[cell] >= _LOSSES_IN_A_ROW:
                times = self._losses.pop(cell)
                ending = Ending("lost", f"its host went down {times} times in a row; {name}: {why}")
            # By then a host that has only been cut off has ended the command.
            self._loop.call_later(supervisor.GRACE + 1, job.end, ending)
        machine.jobs, machine.number, machine.ready, machine.trouble = {}, None, False, why
        machine.resting, pause, machine.pause = True, machine.pause, min(2 * machine.pause, _LONGEST_PAUSE)
        self._loop.call_later(_PAUSE_AFTER_REFUSAL if refused else pause, self._wake, machine)
        self._give_up_if_hopeless()

    def _wake(self, machine: _Machine) -> None:
        machine.resting = False
        self._deal()

    def _give_up_if_hopeless(self) -> None:
        """Ends the sweep if all hosts are down for too long, or have never worked: they are likelier misspelt."""
        if not all(machine.trouble and not machine.ready for machine in self._machines):
            return
        patience = self._partition.max_pending
        if self._last_up is None or (patience and self._loop.time() - self._last_up > patience):
            causes = "".join(f"\n  {each.engine.name}: {each.trouble}" for each in self._machines)
            for job in self._jobs.values():
                job.end(Unreachable(f"no host can be used, and no try was used:{causes}"))
