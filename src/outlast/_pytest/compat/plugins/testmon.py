"""pytest-testmon, which sends a batch's coverage only with the test that has no next one."""

from outlast._pytest.compat import hooks
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch


class Testmon(Adapter):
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


ADAPTER = Testmon
