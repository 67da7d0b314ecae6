"""Telling plugins of each worker's start and end: through xdist's hooks, and through their adapters."""

import traceback
from collections.abc import Sequence

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.compat.xdist_nodes import Nodes
from outlast._pytest.engine.events import ErrorOutsideTests, Events, WorkerExited, WorkerStarted
from outlast._pytest.ipc.scratch import Scratch


class WorkerNews:
    def __init__(
        self, events: Events, nodes: Nodes, adapters: Sequence[Adapter], scratch: Scratch | None
    ) -> None:
        self.lost_a_worker = False
        self._emit, self._nodes, self._adapters, self._scratch = events.emit, nodes, adapters, scratch
        events.on(WorkerStarted, lambda event: nodes.ready(event.number))
        events.on(WorkerExited, self._on_exit)

    def _on_exit(self, event: WorkerExited) -> None:
        message = event.last_message
        self.lost_a_worker |= message is None
        for adapter in self._adapters:
            adapter.receive_worker(
                self._scratch, event.slot, message and message.plugin_data.get(adapter.name)
            )
        try:
            self._nodes.down(event.number, message and message.worker_output)
        except pytest.exit.Exception:
            raise
        except Exception:
            # Often it expects output from a worker that has died. That must not cost the rest of the suite.
            self._emit(
                ErrorOutsideTests(f"pytest_testnodedown for worker {event.number}", traceback.format_exc())
            )
