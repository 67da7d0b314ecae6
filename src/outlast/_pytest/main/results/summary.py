"""The closing section of pytest's output."""

from collections.abc import Sequence

from outlast._pytest.engine.events import Diagnosed, Events, ProcessLeaked, ReuseCounted, Stressed
from outlast._pytest.main.results import stress
from outlast._pytest.main.results.console import Console
from outlast._pytest.main.results.costs import Costs
from outlast._pytest.main.results.results import Results
from outlast._system.quantities import counted


class Summary:
    def __init__(self, events: Events, several_machines: bool) -> None:
        self._findings: list[str] = []
        self._leaked: list[str] = []
        self.costs = Costs(events)
        self._stressed: list[Stressed] = []
        events.on(Stressed, self._stressed.append)
        self._counts: list[ReuseCounted] = []
        events.on(ReuseCounted, self._counts.append)
        self._machines = None
        if several_machines:
            from outlast._pytest.main.results.machines import MachineSummary

            self._machines = MachineSummary(events)
        events.on(Diagnosed, lambda event: self._findings.extend([event.words, f"    {event.command}"]))
        events.on(ProcessLeaked, lambda event: self._leaked.append(event.text))

    def write(
        self, console: Console, results: Results, not_run: int, stopped: bool, remarks: Sequence[str]
    ) -> None:
        say = console.close_with
        for test, (first, *_, last) in results.flaky.items():
            where = f" (on {first.machine})" if first.machine else ""
            say(
                f"FLAKY {test.item.nodeid} - passed on attempt {last.number}, after: {first.reason}{where}",
                yellow=True,
            )
        for test, attempts in results.failed_at_first.items():
            if test.quarantined and attempts[-1].failed:
                say(f"QUARANTINED {test.item.nodeid} - {attempts[-1].reason}", yellow=True)
        for line in [*stress.lines(self._stressed), *self._findings]:
            say(line)
        for test in results.interrupted:
            say(f"INTERRUPTED {test.item.nodeid}", red=True)
        for ran, reused in self._counts:
            say(f"affected: {counted(ran, 'test')} ran, {reused:,} reused")
        if not_run:
            say(f"not run: {counted(not_run, 'test')}", routine=not stopped, yellow=True)
        for line in [*(f"leaked process: {text}" for text in self._leaked), *remarks]:
            say(line, yellow=True)
        if self._machines:
            for line in self._machines.warnings():
                say(line, yellow=True)
            for line in self._machines.lines():
                say(line, routine=True)
        for line in self.costs.lines():
            say(line, routine=True)
