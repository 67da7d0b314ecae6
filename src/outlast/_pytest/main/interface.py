"""Where the tests run: on this machine, on others, or nowhere."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from outlast._ledger.history import Known
from outlast._pytest.engine.model import Attempt, Finding, Test
from outlast._pytest.ipc.scratch import Scratch
from outlast._scheduler.model import Unit


class Machines(Protocol):
    """A run calls these in this order."""

    jobs: int

    def plan(self, tests: list[Test], known: Mapping[str, Known], may_reorder: bool) -> list[Unit[Test]]:
        return []

    def started(self, earlier_workers: int) -> contextlib.AbstractContextManager[Scratch | None]:
        """Have the workers ready meanwhile. `earlier_workers` counts those of a run that this one resumes."""
        return contextlib.nullcontext()

    def announce_failures(self, count: int) -> None:
        return

    def run(self, units: Sequence[Unit[Test]], emit: Callable[[object], None]) -> None:
        return

    def run_again(self, tests: list[Test]) -> list[Attempt]:
        """Run these tests in one new worker, and keep their attempts from the results."""
        return []

    def explain(
        self, failures: Sequence[Sequence[Attempt]], attempts: Sequence[Attempt]
    ) -> Iterator[tuple[Test, Finding]]:
        """Diagnose the failed tests. `failures` has each one's own attempts, and `attempts` all of the run's."""
        return iter(())

    @property
    def forks(self) -> bool:
        return False

    def close(self) -> None:
        return


class NoMachine(Machines):
    """For a run in which every result is reused, so that no server starts and no fixture is set up."""

    jobs = 1
