"""The main loop on several machines: the dealer's commands go to the agents, and their news goes to the dealer."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from outlast._pytest.engine import agent_messages as m
from outlast._pytest.engine.events import RetryStarted, Running, TestSettled, Tick
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.schedule.controller import finish_attempt
from outlast._pytest.engine.schedule.executor import Stop
from outlast._pytest.engine.settings import Settings
from outlast._pytest.engine.workers.death_reports import complete_reports
from outlast._pytest.ipc.messages import Details, StopKind, StopRequest
from outlast._pytest.main.machines.pool import Gone, MachinePool, MachineProxy, News, State
from outlast._pytest.main.machines.suspects import Suspects
from outlast._scheduler import dealer
from outlast._scheduler.model import Added, Outcome, Settled, Stopped, Unit
from outlast._system import debug_log
from outlast._system.processes import GRACE

# How long a machine may take to answer a stop. Its workers have their grace twice: to tear down, and after SIGTERM.
PATIENCE = {Stop.INTERRUPT: 2 * GRACE + 2, Stop.KILL: 1.0}


class RemoteController:
    def __init__(
        self,
        pool: MachinePool,
        places: dict[Test, int],
        settings: Settings,
        emit: Callable[[object], None],
        must_stop: Callable[[], Stop],
    ) -> None:
        """`places` has the number by which each test travels."""
        self._pool, self._places, self._settings = pool, places, settings
        self._emit, self._must_stop = emit, must_stop
        self._dealer: dealer.Dealer[Test] = dealer.Dealer(
            len(pool.machines),
            retry_at_once=settings.retry_at_once,
            retries_in_all=settings.limits.retries_in_all,
            log=debug_log.logger("dealer"),
        )
        self._machines: dict[str, MachineProxy] = {}
        self._suspects = Suspects()
        self._blameless: set[str] = set()  # machines that a test has taken down
        self._restarted_by = math.inf
        self._stop, self._give_up_at = Stop.NONE, math.inf
        self._recent: deque[float] = deque([0.0], maxlen=1000)  # the seconds that tests have taken

    def run(self, units: Sequence[Unit[Test]]) -> None:
        self._check_stop()
        self._tell(Added(units))
        tick = Tick(self._running)
        while not self._dealer.done:
            for machine, news in self._pool.poll():
                self._hear(machine, news)
            self._drop_the_overdue()
            if not (self._dealer.done or self._stop) and all(
                each.state is State.GONE for each in self._pool.machines
            ):
                self._restart_or_give_up()
            self._emit(tick)
            self._check_stop()

    def _running(self) -> list[Running]:
        return [each for machine in self._pool.those(State.JOINED) for each in machine.running]

    def _hear(self, machine: MachineProxy, news: News) -> None:
        failed = False
        if isinstance(news, Attempt):
            failed = news.failed
            self._recent.append(news.seconds)
            self._finish(news, machine.held.pop(news.test))
        elif isinstance(news, m.GivenBack):
            self._tell(
                dealer.GaveBack(machine.name, [machine.held.pop(test) for test in dict.fromkeys(news.tests)])
            )
        elif isinstance(news, m.Ready):
            self._machines[machine.name] = machine
            self._tell(dealer.Joined(machine.name, news.jobs))
        elif isinstance(news, Gone):
            self._lose(machine, news)
        elif isinstance(news, RetryStarted | StopRequest):
            self._emit(news)
        self._check_stop()
        if failed and self._settings.retry_at_once:
            self._pool.send(machine, m.FailureAcknowledged())

    def _finish(self, attempt: Attempt, unit: Unit[Test]) -> None:
        self._carry_out(finish_attempt(attempt, unit, self._dealer.handle, self._emit))

    def _tell(self, event: dealer.Event[Test]) -> None:
        self._carry_out(self._dealer.handle(event))

    def _carry_out(self, commands: list[dealer.Command[Test]]) -> None:
        for command in commands:
            if isinstance(command, Settled):
                self._emit(TestSettled(command.unit.payload))
            elif isinstance(command, dealer.Deal):
                machine, places = self._machines[command.machine], self._places
                machine.held.update((unit.payload, unit) for unit in command.units)
                failures = {places[unit.payload]: unit.failures for unit in command.units if unit.failures}
                self._pool.send(machine, m.Deal([places[unit.payload] for unit in command.units], failures))
            elif isinstance(command, dealer.TakeBack):
                self._pool.send(self._machines[command.machine], m.GiveBack(command.blocks))

    def _check_stop(self) -> None:
        if (how := self._must_stop()) > self._stop:
            self._stop = how
            self._give_up_at = min(self._give_up_at, time.monotonic() + PATIENCE.get(how, math.inf))
            for machine in self._pool.those(State.JOINED):
                self._pool.send(machine, how)
            self._tell(Stopped())

    def _drop_the_overdue(self) -> None:
        for deadline, state, why in (
            (self._give_up_at, State.JOINED, "it did not stop when told to"),
            (self._restarted_by, State.STARTING, "it did not come back"),
        ):
            if time.monotonic() > deadline:
                for machine in self._pool.those(state):
                    self._hear(machine, self._pool.drop(machine, why))

    def _restart_or_give_up(self) -> None:
        """Restarts the machines that a test took down. Any other may have been taken away on purpose."""
        again = [machine for machine in self._pool.machines if machine.name in self._blameless]
        self._blameless.clear()
        self._restarted_by = time.monotonic() + self._settings.lost_after
        for machine in again:
            self._pool.restart(machine)
        if not again:
            heading = "no machine is left" if self._machines else "no machine could be used"
            self._emit(StopRequest(StopKind.NO_MACHINE, "\n\n".join([heading, *self._pool.reasons])))

    def _lose(self, machine: MachineProxy, gone: Gone) -> None:
        held, machine.held = list(machine.held.values()), {}
        suspects = []
        if gone.mid_test and not self._stop:
            if found := self._suspects.culprit(held):
                blamed = self._blame(*found, machine, gone.why)
                self._blameless.update(found[1], [machine.name])
                # Before its result, or the machine would be free for the next suspect.
                self._tell(dealer.Left(machine.name, owes=held))
                self._finish(blamed, held[0])
                return
            now = time.monotonic()
            in_flight = {each.test: now - each.since for each in machine.running if each.test}
            usual = sum(self._recent) / len(self._recent)
            suspects = self._suspects.choose(machine.name, held, in_flight, usual)
        self._tell(dealer.Left(machine.name, suspects))

    def _blame(self, test: Test, earlier: list[str], machine: MachineProxy, why: str) -> Attempt:
        names = f"{', '.join(earlier)}, and then {machine.name}, where it ran alone"
        cause = f"machines are lost when it runs: {names}\n\n{machine.name}: {why}"
        worker, slot = next(reversed(machine.workers.items()), (0, machine.number))
        reports = complete_reports(test.item, [], "call", cause, [], 0)
        return Attempt(
            test,
            Outcome.LOST,
            reports,
            slot=slot,
            worker=worker,
            details=Details(retryable=False),
            machine=machine.name,
        )
