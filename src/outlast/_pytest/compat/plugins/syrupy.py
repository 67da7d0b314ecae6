"""syrupy, which calls a snapshot unused, and may delete it, unless it has seen it asserted."""

from outlast._pytest.compat.plugins import Adapter


class Syrupy(Adapter):
    name = "syrupy"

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

    def finish(self, whole: bool) -> str | None:
        snapshots = self.config._syrupy
        reports = getattr(snapshots, "_worker_reports", [])
        # Only the main process knows of every test's outcome. A skipped test's snapshots are not unused.
        outcomes = {nodeid: status.value for nodeid, status in snapshots._selected_items.items()}
        for report in reports:
            report["selected"] = outcomes
        # It would expect a report from exactly this many workers.
        self.config.option.numprocesses = None
        if whole:
            return None
        self.config.option.disable_unused_snapshots = True
        return (
            "unused snapshots were not looked for, since some tests' use of them is unknown"
            if reports
            else None
        )

    def worker_finishing(self) -> None:
        if not self.config._syrupy._assertions:
            self.config.workeroutput.pop("syrupy_report", None)  # a list of every test, and nothing else
