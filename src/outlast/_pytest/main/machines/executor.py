"""The executor for other machines. A lease is a batch of tests for one of them, whose agent schedules it there."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from outlast._pytest.ipc.messages import Details, StopKind, StopRequest
from outlast._pytest.main.events import RetryStarted, Running
from outlast._pytest.main.machines import messages as m
from outlast._pytest.main.machines.pool import Gone, MachinePool, MachineProxy, State
from outlast._pytest.main.machines.suspects import Suspects
from outlast._pytest.main.model import Attempt, Test
from outlast._pytest.main.schedule.executor import ExecutorEvent, Stop
from outlast._pytest.main.settings import Settings
from outlast._pytest.main.workers.death_reports import complete_reports
from outlast._scheduler.lanes import blocks
from outlast._scheduler.model import NOTHING, Joined, Lease, Left, Outcome, Returned
from outlast._system.processes import GRACE

# How long a machine may take to answer a stop. Its workers have their grace twice: to tear down, and after SIGTERM.
PATIENCE = {Stop.INTERRUPT: 2 * GRACE + 2, Stop.KILL: 1.0}


class RemoteExecutor:
    def __init__(
        self, pool: MachinePool, places: dict[Test, int], done: Callable[[], bool], settings: Settings
    ) -> None:
        """`done` says whether every test that will run has. Until then, a machine may yet come."""
        self._pool, self._places, self._done, self._settings = pool, places, done, settings
        self._machines: dict[str, MachineProxy] = {}
        self._suspects = Suspects()
        self._blameless: set[str] = set()  # machines that a test has taken down
        self._restarted_by = math.inf
        self._stop, self._give_up_at = Stop.NONE, math.inf
        self._recent: deque[float] = deque([0.0], maxlen=1000)  # the seconds that tests have taken

    @property
    def busy(self) -> bool:
        return not self._done()

    def running(self) -> list[Running]:
        return [each for machine in self._pool.those(State.JOINED) for each in machine.running]

    def start(self, lease: Lease[Test]) -> None:
        machine, places = self._machines[lease.pool], self._places
        machine.held.update((unit.payload, unit) for unit in lease.units)
        failures = {places[unit.payload]: unit.failures for unit in lease.units if unit.failures}
        self._pool.send(machine, m.Deal([places[unit.payload] for unit in lease.units], failures))

    def recall(self, lease: Lease[Test], everything: bool) -> None:
        self._pool.send(self._machines[lease.pool], m.GiveBack(sum(1 for _ in blocks(lease.units))))

    def stop(self, how: Stop) -> None:
        self._stop = how
        self._give_up_at = min(self._give_up_at, time.monotonic() + PATIENCE.get(how, math.inf))
        for machine in self._pool.those(State.JOINED):
            self._pool.send(machine, how)

    def poll(self) -> Iterator[ExecutorEvent]:
        for machine, news in self._pool.poll():
            if isinstance(news, Attempt):
                del machine.held[news.test]
                self._recent.append(news.seconds)
                failed = news.failed
                yield news
                if failed and self._settings.retry_at_once:
                    self._pool.send(machine, m.Weighed())
            elif isinstance(news, m.GivenBack):
                lease: Lease[Test] = Lease(machine.name, 0, [], NOTHING, exclusive=False)
                yield Returned(lease, [machine.held.pop(test) for test in dict.fromkeys(news.tests)])
            elif isinstance(news, m.Ready):
                self._machines[machine.name] = machine
                yield Joined(machine.name, news.jobs)
            elif isinstance(news, Gone):
                yield from self._lose(machine, news)
            elif isinstance(news, RetryStarted | StopRequest):
                yield news
        for machine in self._pool.those(State.JOINED) if time.monotonic() > self._give_up_at else ():
            yield from self._lose(machine, self._pool.drop(machine, "it did not stop when told to"))
        for machine in self._pool.those(State.STARTING) if time.monotonic() > self._restarted_by else ():
            yield from self._lose(machine, self._pool.drop(machine, "it did not come back"))
        if self.busy and not self._stop and all(each.state is State.GONE for each in self._pool.machines):
            yield from self._restart_or_give_up()

    def _restart_or_give_up(self) -> Iterator[StopRequest]:
        """A machine that went for no known reason is left alone: somebody may have taken it away on purpose."""
        again = [machine for machine in self._pool.machines if machine.name in self._blameless]
        self._blameless.clear()
        self._restarted_by = time.monotonic() + self._settings.lost_after
        for machine in again:
            self._pool.restart(machine)
        if not again:
            heading = "no machine is left" if self._machines else "no machine could be used"
            yield StopRequest(StopKind.NO_MACHINE, "\n\n".join([heading, *self._pool.reasons]))

    def _lose(self, machine: MachineProxy, gone: Gone) -> Iterator[ExecutorEvent]:
        held, machine.held = list(machine.held.values()), {}
        suspects = []
        if gone.mid_test and not self._stop:
            if found := self._suspects.culprit(held):
                blamed = self._blame(*found, machine, gone.why)
                self._blameless.update(found[1], [machine.name])
                # Before its result, or the machine would be free for the next suspect.
                yield Left(machine.name, owes=held)
                yield blamed
                return
            now = time.monotonic()
            in_flight = {test: now - since for _, test, since in machine.running if test}
            usual = sum(self._recent) / len(self._recent)
            suspects = self._suspects.choose(machine.name, held, in_flight, usual)
        yield Left(machine.name, suspects)

    def _blame(self, test: Test, earlier: list[str], machine: MachineProxy, why: str) -> Attempt:
        names = f"{', '.join(earlier)}, and then {machine.name}, where it ran alone"
        cause = f"machines are lost when it runs: {names}\n\n{machine.name}: {why}"
        worker, slot = next(reversed(machine.workers.items()), (0, machine.number))
        reports = complete_reports(test.item, [], "call", cause, [], 0)
        details = Details(retryable=False)
        return Attempt(
            test,
            Outcome.LOST,
            reports,
            slot,
            worker,
            0,
            time.time(),
            0.0,
            details=details,
            machine=machine.name,
        )
