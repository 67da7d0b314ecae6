"""flaky, which prepares its worker's output in `pytest_configure`: too early for a fork."""

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch


class Flaky(Adapter):
    name = "flaky"

    def worker_started(self, scratch: Scratch, spec: WorkerSpec) -> None:
        self.config.workeroutput.setdefault("flaky_report", "")


ADAPTER = Flaky
