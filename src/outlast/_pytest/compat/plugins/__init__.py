"""Adapters for the plugins that need more than xdist's protocol."""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch

# By each adapter's name: where it is, and the module whose presence makes it worth importing.
_ADAPTERS = {
    "benchmark": ("benchmark:Benchmark", "pytest_benchmark"),
    "coverage": ("coverage:Coverage", "coverage"),
    "flaky": ("small:Flaky", "flaky"),
    "metadata": ("small:Metadata", "pytest_metadata"),
    "retry": ("small:Retry", "pytest_retry"),
    "testmon": ("small:Testmon", "testmon"),
    "allure": ("small:Allure", "allure_pytest"),
    "randomly": ("small:Randomly", "pytest_randomly"),
    "syrupy": ("syrupy:Syrupy", "syrupy"),
}


class Adapter:
    """What one plugin needs in order to work across processes.

    Every method is optional. Its `data` must be plain, since it travels between processes.
    """

    name: str

    def __init__(self, config: pytest.Config) -> None:
        self.config: Any = config

    # In the main process

    def applies(self) -> bool:
        return True

    def reason_to_stay_in_process(self) -> str | None:
        return None

    def needs_every_test(self) -> str | None:
        """Why no result may be reused, if that is so."""
        return None

    def wants_the_machine(self, item: pytest.Item) -> bool:
        return False

    def data_for_spawned(self) -> Any:
        return None

    def reproduction_arguments(self) -> list[str]:
        return []

    def receive_test(self, data: Any) -> None:
        """Take what `test_finished` has returned, for the attempt that enters the results."""

    def receive_worker(self, scratch: Scratch | None, slot: int, data: Any) -> None:
        """Take what `worker_finishing` has returned, or None if the worker died.

        On another machine it has no scratch.
        """

    def receive_from_machine(self, data: Any) -> None:
        """Take what `for_main_machine` has returned."""

    def finish(self, whole: bool) -> str | None:
        """Returns a line for the summary. The run is `whole` if every test ran in a worker that left in order."""
        return None

    # In an agent

    def for_main_machine(self, scratch: Scratch, slot: int, as_in_main: Callable[[str], str]) -> Any:
        """Return what a worker that has gone has left in files. `as_in_main` translates a path in the project."""

    # In a spawned worker or an agent, before it collects

    def spawned(self, data: Any) -> None:
        pass

    def spawned_configuring(self) -> None:
        pass

    # In any worker

    def worker_started(self, scratch: Scratch, spec: WorkerSpec) -> None:
        pass

    def test_finished(self) -> Any:
        return None

    def worker_finishing(self) -> Any:
        return None


def named(config: pytest.Config, names: Iterable[str]) -> list[Adapter]:
    return [pkgutil.resolve_name(f"{__name__}.{_ADAPTERS[name][0]}")(config) for name in names]


def in_use(config: pytest.Config) -> list[Adapter]:
    present = [name for name, (_, module) in _ADAPTERS.items() if module in sys.modules]
    return [adapter for adapter in named(config, present) if adapter.applies()]
