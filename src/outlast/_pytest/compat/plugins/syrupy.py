"""syrupy, which calls a snapshot unused, and may delete it, unless it has seen it asserted."""

from typing import Any

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.channel import Scratch


class Syrupy(Adapter):
    name = "syrupy"

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._reports: list[dict[str, Any]] = []

    def applies(self) -> bool:
        return hasattr(self.config, "_syrupy")

    def reason_to_stay_in_process(self) -> str | None:
        snapshots = self.config._syrupy
        uses_it = any(
            "snapshot" in getattr(item, "fixturenames", ()) for item in snapshots.pytest_session.items
        )
        if uses_it and not hasattr(snapshots, "add_worker_report"):
            return "this release of syrupy cannot gather results from workers"
        return None

    def receive_worker(self, scratch: Scratch, slot: int, data: Any) -> None:
        if data:
            self._reports.append(data)

    def finish(self, whole: bool) -> str | None:
        snapshots = self.config._syrupy
        # Only the main process knows of every test's outcome. A skipped test's snapshots are not unused.
        outcomes = {nodeid: status.value for nodeid, status in snapshots._selected_items.items()}
        for report in self._reports:
            snapshots.add_worker_report(report | {"selected": outcomes})
        if whole:
            return None
        self.config.option.disable_unused_snapshots = True
        return (
            "unused snapshots were not looked for, since some tests' use of them is unknown"
            if self._reports
            else None
        )

    def worker_finishing(self) -> Any:
        if not self.config._syrupy._assertions:
            return {}
        self.config._syrupy.finish()
        return self.config.workeroutput.get("syrupy_report", {})


ADAPTER = Syrupy
