"""What stands in for the machines when every result is reused, so that no server starts and no fixture is set up."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from outlast._ledger.history import Known
from outlast._pytest.engine.model import Attempt, Finding, Test
from outlast._scheduler.model import Unit


class NoMachine:
    jobs, forks = 1, False

    def plan(self, tests: list[Test], known: Mapping[str, Known], may_reorder: bool) -> list[Unit[Test]]:
        assert not tests
        return []

    def started(self, earlier_workers: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def announce_failures(self, count: int) -> None:
        pass

    def run(self, units: Sequence[Unit[Test]], emit: Callable[[object], None]) -> None:
        pass

    def run_again(self, tests: list[Test]) -> list[Attempt]:
        return []

    def explain(
        self, failures: Sequence[Sequence[Attempt]], attempts: Sequence[Attempt]
    ) -> Iterator[tuple[Test, Finding]]:
        return iter(())

    def close(self) -> None:
        pass
