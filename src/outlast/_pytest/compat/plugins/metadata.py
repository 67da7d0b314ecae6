"""pytest-metadata, which prepares its worker's output in `pytest_configure`: too early for a fork."""

import sys

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch


class Metadata(Adapter):
    name = "metadata"

    def worker_started(self, scratch: Scratch, spec: WorkerSpec) -> None:
        key = getattr(sys.modules.get("pytest_metadata.plugin"), "metadata_key", None)
        self.config.workeroutput.setdefault("metadata", self.config.stash.get(key, {}))


ADAPTER = Metadata
