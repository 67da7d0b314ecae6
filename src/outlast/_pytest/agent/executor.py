"""The local executor, with the main process's orders woven into what it yields: tests come, and are taken back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

from outlast._pytest.agent.line import Line
from outlast._pytest.engine import agent_messages as m
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.schedule.executor import Executor, ExecutorEvent, Stop
from outlast._scheduler.model import Added, Lease, Released, Returned, Unit, Withdrawn
from outlast._system.unpatched import real

_ROUND = 0.1


class DealtExecutor:
    def __init__(
        self,
        line: Line,
        units: Sequence[Unit[Test]],
        events: ev.Events,
        obey: Callable[[Stop | m.Failures], None],
        failures_can_stop: bool,
    ) -> None:
        self._line, self._obey, self._failures_can_stop = line, obey, failures_can_stop
        self._units = {unit.payload.index: unit for unit in units}
        self._held: dict[Test, None] = {}
        self._unstarted: list[Test] = []  # that the scheduler has let go of
        self._leases: dict[Lease[Test], None] = {}
        self._in_flight: list[tuple[int, Test | None]] = []
        self._to_give_back: int | None = None
        self._unweighed = 0
        self._ending = False
        self.reuse({}, {})
        events.on(ev.AttemptEnded, lambda event: self._held.pop(event.attempt.test))
        events.on(ev.TestSettled, self._on_settled)

    def reuse(self, results: Mapping[Test, Attempt], reasons: Mapping[Test, str]) -> None:
        """These tests are not to run, and for those others the reasons are to be shown."""
        self._reused, self._reasons = results, reasons

    def around(self, local: Executor) -> Self:
        self._local = local
        self.recall, self.running = local.recall, local.running
        return self

    @property
    def busy(self) -> bool:
        return self._local.busy or not self._ending

    def start(self, lease: Lease[Test]) -> None:
        self._leases[lease] = None
        self._local.start(lease)

    def stop(self, how: Stop) -> None:
        self._ending = True
        self._local.stop(how)

    def poll(self) -> Iterator[ExecutorEvent]:
        yield from self._listen(0 if self._local.busy else _ROUND)
        blocks, self._to_give_back = self._to_give_back, None
        # The workers' queues come back first, so that the scheduler has all that is unstarted to choose from.
        recalled = {lease for lease in self._leases if len(lease.units) > 1} if blocks else set()
        for lease in recalled:
            self._local.recall(lease, everything=False)
        events = self._local.poll()
        while recalled and (event := next(events, None)) is not None:
            if isinstance(event, Returned | Released):
                recalled.discard(event.lease)
            yield from self._pass_on(event)
        if blocks is not None:
            yield Withdrawn(blocks)
            self._give_back(self._unstarted)
        for event in events:
            yield from self._pass_on(event)
        self._say_what_runs()

    def _pass_on(self, event: ExecutorEvent) -> Iterator[ExecutorEvent]:
        if isinstance(event, Released):
            del self._leases[event.lease]
        yield event
        if self._failures_can_stop and isinstance(event, Attempt) and event.failed:
            # No worker is replaced or fed until the main process has said whether the run goes on.
            self._unweighed += 1
            while self._unweighed:
                yield from self._listen(_ROUND)

    def _listen(self, seconds: float) -> Iterator[ExecutorEvent]:
        inbox = self._line.inbox
        self._line.listen(seconds)
        while inbox:
            match order := inbox[0]:
                case m.Deal():
                    places = [
                        place for place in order.places if place in order.failures or not self._answer(place)
                    ]
                    yield Added([self._take(place, order.failures.get(place, 0)) for place in places])
                case m.GiveBack():
                    self._to_give_back = order.blocks
                case m.FailureAcknowledged():
                    self._unweighed -= 1
                case Stop() | m.Failures():
                    self._obey(order)
                case _:  # a request for later, so no more tests will come
                    self._ending, self._unweighed = True, 0
                    return
            inbox.popleft()

    def _answer(self, place: int) -> bool:
        """Answer with a recorded result, if the test has one that holds here."""
        test = self._units[place].payload
        if test in self._reused:
            self._line.post(self._reused[test])
        elif test in self._reasons:
            self._line.post(ev.Notice(f"{test.item.nodeid} - {self._reasons[test]}"))
        return test in self._reused

    def _take(self, place: int, failures: int) -> Unit[Test]:
        unit = self._units[place]
        # Retries are the main process's to order.
        unit.failures, unit.retries, unit.verdict = failures, 0, None
        self._held[unit.payload] = None
        return unit

    def _on_settled(self, event: ev.TestSettled) -> None:
        if event.test in self._held:
            self._unstarted.append(event.test)

    def _give_back(self, tests: list[Test]) -> None:
        for test in tests:
            del self._held[test]
        self._line.post(m.GivenBack(tests))
        self._line.flush()
        self._unstarted = []

    def give_back_the_rest(self) -> None:
        if self._held:
            self._give_back(list(self._held))

    def _say_what_runs(self) -> None:
        running, now = self._local.running(), real.monotonic()
        if (in_flight := [(each.worker, each.test) for each in running]) != self._in_flight:
            self._in_flight = in_flight
            self._line.post(m.InFlight([each._replace(since=now - each.since) for each in running]))
        self._line.flush()
