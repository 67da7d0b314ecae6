"""The adapters that take a few lines each."""

import sys
from typing import Any

from outlast._pytest.compat import hooks
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch


class Allure(Adapter):
    """allure-pytest, which would empty its folder again in each spawned worker."""

    name = "allure"

    def needs_every_test(self) -> str | None:
        return (
            "Allure's report needs them all"
            if getattr(self.config.option, "allure_report_dir", None)
            else None
        )

    def spawned_configuring(self) -> None:
        self.config.option.clean_alluredir = False


class Flaky(Adapter):
    """flaky, which prepares its worker's output in `pytest_configure`: too early for a fork."""

    name = "flaky"

    def worker_started(self, scratch: Scratch, spec: WorkerSpec) -> None:
        self.config.workeroutput.setdefault("flaky_report", "")


class Metadata(Adapter):
    """pytest-metadata, which prepares its worker's output in `pytest_configure`: too early for a fork."""

    name = "metadata"

    def worker_started(self, scratch: Scratch, spec: WorkerSpec) -> None:
        key = getattr(sys.modules.get("pytest_metadata.plugin"), "metadata_key", None)
        self.config.workeroutput.setdefault("metadata", self.config.stash.get(key, {}))


class Randomly(Adapter):
    """pytest-randomly: the commands that reproduce a failure need the run's seed."""

    name = "randomly"

    def applies(self) -> bool:
        return hasattr(self.config.option, "randomly_seed")

    def reproduction_arguments(self) -> list[str]:
        return [f"--randomly-seed={self.config.option.randomly_seed}", "--randomly-dont-reorganize"]


class Retry(Adapter):
    """pytest-retry, whose own way to report from workers needs a thread, and so forbids a fork."""

    name = "retry"

    def applies(self) -> bool:
        return "pytest_retry.retry_plugin" in sys.modules

    @property
    def _stream(self) -> Any:
        return sys.modules["pytest_retry.retry_plugin"].retry_manager.reporter.stream

    def test_finished(self) -> str | None:
        text: str = self._stream.getvalue()
        self._stream.seek(0)
        self._stream.truncate()
        return text or None

    def receive_test(self, data: Any) -> None:
        self._stream.write(data)


class Testmon(Adapter):
    """pytest-testmon, which sends a batch's coverage only with the test that has no next one."""

    name = "testmon"

    def applies(self) -> bool:
        return bool(self.config.pluginmanager.has_plugin("TestmonCollect"))

    def needs_every_test(self) -> str:
        return "pytest-testmon is choosing them"

    def worker_started(self, scratch: Scratch, spec: WorkerSpec) -> None:
        # A worker does not know its last test beforehand, so each test is a batch.
        plugin = self.config.pluginmanager.get_plugin("TestmonCollect")
        protocol = plugin.pytest_runtest_protocol
        for implementation in hooks.implementations(self.config, "pytest_runtest_protocol"):
            if implementation.plugin is plugin:
                hooks.replace(implementation, lambda item, _: protocol(item, None))
