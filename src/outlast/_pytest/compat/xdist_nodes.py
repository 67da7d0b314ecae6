"""The hooks that xdist's controller calls for each of its workers, which it calls nodes. Main process."""

import functools
import os
import platform
import sys
from types import SimpleNamespace
from typing import Any

import pytest
from pluggy import HookImpl

from outlast._pytest.compat import hooks
from outlast._pytest.compat.xdist import RUN_ID, count_workers

# Their adapters do the work: these hooks would want a remote machine, or a controller that has not collected.
_SKIPPED = {
    "pytest_configure_node": ("pytest_cov",),
    "pytest_testnodedown": ("pytest_cov",),
    "pytest_xdist_node_collection_finished": ("testmon",),
}


class Node:
    """Passes for xdist's `WorkerController`. Like that, it has a `workeroutput` only once its worker has finished."""

    workeroutput: dict[str, Any]
    _workerinfocache = ""  # or every failure would begin with a line on this machine

    def __init__(self, config: pytest.Config, spec: Any, workers: int) -> None:
        self.config = config
        here = {
            "version_info": tuple(sys.version_info),
            "executable": sys.executable,
            "cwd": str(config.invocation_params.dir),
        }
        remote = SimpleNamespace(platform=sys.platform, **here)
        self.gateway = SimpleNamespace(id=spec.id, spec=spec, _rinfo=lambda: remote)
        self.workerinfo = here | {
            "id": spec.id,
            "spec": spec,
            "version": sys.version,
            "sysplatform": sys.platform,
            "platform": platform.system(),
        }
        self.workerinput: dict[str, Any] = {
            "workerid": spec.id,
            "workercount": workers,
            "testrunuid": os.environ[RUN_ID],
            "mainargv": list(sys.argv),
        }
        self.report_fields = {
            "node": self,
            "worker_id": spec.id,
            "testrun_uid": self.workerinput["testrunuid"],
        }

    def on_machine(self, name: str) -> None:
        self._workerinfocache = f"[{self.gateway.id}] on {name}"

    def __repr__(self) -> str:
        return f"<WorkerController {self.gateway.id}>"


class Nodes:
    """A node for each worker process. A replacement has a node of its own, under its slot's name."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._workers = 0
        self._specs: dict[int, Any] = {}  # by slot
        self._nodes: dict[int, Node] = {}  # by worker
        self._ahead: dict[int, Node] = {}  # by slot

    @functools.cached_property
    def _ids(self) -> list[str]:
        return [item.nodeid for item in self._session.items]

    def set_up(self, workers: int) -> None:
        self._workers = workers
        count_workers(self._config, workers)
        self._call(
            "pytest_xdist_setupnodes", config=self._config, specs=list(map(self._spec, range(workers)))
        )

    def _spec(self, slot: int) -> Any:
        local = {"popen": True, "ssh": None, "socket": None, "python": None, "chdir": None}
        return self._specs.setdefault(slot, SimpleNamespace(id=f"gw{slot}", env={}, **local))

    def of(self, worker: int, slot: int) -> Node:
        if worker not in self._nodes:
            self._nodes[worker] = Node(self._config, self._spec(slot), self._workers)
        return self._nodes[worker]

    def configure(self, worker: int, slot: int) -> Node:
        if slot in self._ahead:
            self._nodes[worker] = self._ahead.pop(slot)
            return self._nodes[worker]
        return self._configure(self.of(worker, slot))

    def configure_ahead(self, slot: int) -> Node:
        """Configure the node of a slot's first worker, whose input an agent needs before it collects."""
        self._ahead[slot] = self._configure(Node(self._config, self._spec(slot), self._workers))
        return self._ahead[slot]

    @property
    def plugins_configure_them(self) -> bool:
        return any(
            map(self._chosen, ("pytest_xdist_setupnodes", "pytest_xdist_newgateway", "pytest_configure_node"))
        )

    def _configure(self, node: Node) -> Node:
        self._call("pytest_xdist_newgateway", gateway=node.gateway)
        self._call("pytest_configure_node", node=node)
        return node

    def ready(self, worker: int) -> None:
        self._call("pytest_testnodeready", node=self._nodes[worker])
        self._call("pytest_xdist_node_collection_finished", node=self._nodes[worker], ids=self._ids)

    def down(self, worker: int, output: dict[str, Any] | None) -> None:
        node = self._nodes[worker]
        if output is not None:
            node.workeroutput = output
        self._call(
            "pytest_testnodedown", node=node, error="Not properly terminated" if output is None else None
        )

    def forget(self, worker: int) -> None:
        self._nodes.pop(worker, None)

    def crashed(self, report: pytest.TestReport) -> None:
        """Tell plugins of a crash.

        A plugin may reword the report. Retries are ours, so one that it would run again stays a failure.
        """
        pending: list[str] = []
        scheduler = SimpleNamespace(config=self._config, mark_test_pending=pending.append)
        self._config.hook.pytest_handlecrashitem(crashitem=report.nodeid, report=report, sched=scheduler)
        if pending:
            report.outcome = "failed"

    def _chosen(self, hook: str) -> list[HookImpl]:
        every = hooks.implementations(self._config, hook)
        return [each for each in every if hooks.package_of(each.plugin) not in _SKIPPED.get(hook, ())]

    def _call(self, hook: str, **arguments: object) -> None:
        hooks.call_only(self._config, hook, self._chosen(hook), **arguments)
