"""The closing section of pytest's output."""

from collections.abc import Iterator, Sequence

from outlast._analysis.rates import failure_rate_interval
from outlast._pytest.engine.events import Diagnosed, Events, ProcessLeaked, ReuseCounted, Stressed
from outlast._pytest.main.results.console import Console
from outlast._pytest.main.results.costs import Costs
from outlast._pytest.main.results.results import Results
from outlast._system.quantities import counted

_MOST_NAMED = 10  # of the tests that never failed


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
        for line in [*_stress_lines(self._stressed), *self._findings]:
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


def _stress_lines(results: Sequence[Stressed]) -> Iterator[str]:
    steady = [each for each in results if not each.failures]
    for test, runs, failures in results:
        if failures or len(steady) <= _MOST_NAMED:
            yield f"STRESS {test.item.nodeid} - {failures:,} of {counted(runs, 'run')} failed: {_rate(failures, runs)}"
    if len(steady) > _MOST_NAMED:
        runs = min(each.runs for each in steady)
        yield f"STRESS {len(steady):,} tests never failed, in at least {counted(runs, 'run')} each: {_rate(0, runs)}"


def _rate(failures: int, runs: int) -> str:
    low, high = failure_rate_interval(failures, runs)
    return f"{_percent(failures / runs)} (95% interval {_percent(low)} to {_percent(high)})"


def _percent(share: float) -> str:
    two_digits = float(f"{100 * share:.2g}")
    return f"{two_digits:f}".rstrip("0").rstrip(".") + "%"
