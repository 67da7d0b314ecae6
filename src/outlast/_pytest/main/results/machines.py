"""What the terminal says of a run's machines: which were lost, what each did, and whether failures cluster on one."""

from collections import Counter
from collections.abc import Iterator

from outlast._analysis.rates import chance_of_cluster
from outlast._pytest.engine import events as ev
from outlast._system.quantities import counted

_FEW = 8  # machines, which are listed
_LEAST_CLUSTER = 3
_BY_CHANCE = 0.05  # the most that a cluster may be likely to be, on any of the machines


class MachineSummary:
    def __init__(self, events: ev.Events) -> None:
        self._emit = events.emit
        self._tests: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._lost: list[str] = []
        self._unused: list[str] = []
        events.on(ev.MachineJoined, lambda event: self._tests.update({event.name: 0}))
        events.on(ev.MachineLost, self._on_loss)
        events.on(ev.MachinesUnused, lambda event: self._unused.extend(event.names))
        events.on(ev.AttemptEnded, self._count)
        events.on(ev.AttemptRestored, self._count)

    def _count(self, event: ev.AttemptEnded | ev.AttemptRestored) -> None:
        attempt = event.attempt
        if attempt.machine and attempt.number == 1:
            self._tests[attempt.machine] += 1
            self._failures[attempt.machine] += attempt.failed

    def _on_loss(self, event: ev.MachineLost) -> None:
        what = "was lost" if event.had_joined else "could not be used"
        held = f", with {counted(event.tests, 'test')} unfinished" if event.tests else ""
        first, _, rest = event.why.partition("\n")
        self._lost.append(f"machine {event.name} {what}{held}: {first}")
        self._emit(ev.Notice("\n    ".join([self._lost[-1], *rest.splitlines()])))

    def warnings(self) -> Iterator[str]:
        yield from self._lost
        tests, failures = self._tests.total(), self._failures.total()
        for name, failed in self._failures.most_common():
            ran = self._tests[name]
            if (
                failed >= _LEAST_CLUSTER
                and chance_of_cluster(failed, ran, failures, tests) * len(self._tests) < _BY_CHANCE
            ):
                yield (
                    f"failures cluster on {name}: {failed} of its {ran} tests failed, "
                    f"against {failures - failed} of {tests - ran} elsewhere"
                )

    def lines(self) -> Iterator[str]:
        if len(self._tests) > _FEW:
            least, most = min(self._tests.values()), max(self._tests.values())
            yield f"machines: {len(self._tests)}, with {least} to {most} tests each"
        elif self._tests:
            yield "machines: " + ", ".join(
                f"{name} ran {tests}" for name, tests in sorted(self._tests.items())
            )
        if unused := self._unused:
            names = ", ".join(unused) if len(unused) <= _FEW else f"{len(unused)} machines"
            yield f"not waited for: {names}"
