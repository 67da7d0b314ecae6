"""The plugin of an agent's pytest. To other plugins an agent is an xdist worker, so they leave the records alone."""

import dataclasses
import os
import pickle
import sys
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from outlast._pytest.agent.line import Line
from outlast._pytest.agent.service import Service
from outlast._pytest.common.output import flush_streams
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import plugins, replaced, reporters, xdist
from outlast._pytest.engine.agent_messages import Differs, Invocation, PackedSuite, Suite
from outlast._pytest.engine.collect.plugin import CollectingPlugin
from outlast._pytest.engine.settings import read_settings
from outlast._pytest.inputs.file_uses import FILE_USES
from outlast._remote.connection import Closed
from outlast._system import debug_log
from outlast._system.grouping import grouped_by

_MOST_NAMED = 10


class AgentPlugin(CollectingPlugin):
    """It watches the collection as the main process does, to know how its workers may start."""

    def __init__(self, config: pytest.Config, line: Line, invocation: Invocation) -> None:
        super().__init__(config)
        self._line, self._invocation = line, invocation
        self._collection.randomness = Randomness(invocation.random_state)
        self._collection.absent_paths.update(invocation.absent_paths)
        self._collection.given_plugins.take_over(invocation.plugins)
        identity = invocation.worker_input
        os.environ[xdist.RUN_ID], os.environ[xdist.WORKER] = identity["testrunuid"], identity["workerid"]
        os.environ[xdist.WORKER_COUNT] = str(identity["workercount"])
        # A plugin that asks is told yes, and so its forks would have the wrong worker's answer.
        vars(config).update(workerinput=identity, workeroutput={})
        data = pickle.loads(invocation.plugin_data)
        self._early_adapters = plugins.named(config, data)
        for adapter in self._early_adapters:
            adapter.spawned(data[adapter.name])

    def take_over(self) -> None:
        config, number = self._config, self._invocation.number
        self._note_options()
        settings = read_settings(config, in_agent=True)
        # Which tests run is settled in the main process.
        self._settings = dataclasses.replace(
            settings, jobs=self._invocation.jobs or settings.jobs, shard=None, only=[]
        )
        replaced.switch_off(config)
        xdist.become_spawned_worker(config)
        options = vars(config.option)
        options.update(
            dict.fromkeys(("lf", "stepwise", "stepwise_skip", "stepwise_reset", "cacheclear"), False)
        )
        # The main process's files may be this machine's too.
        options.update(log_file_mode="a", debug=None)
        if base := options.get("basetemp"):
            Path(base).mkdir(parents=True, exist_ok=True)
            options["basetemp"] = str(Path(base, f"machine{number}").absolute())
        if settings.debug and settings.debug.parent.is_dir():
            config.add_cleanup(debug_log.start(Path(f"{settings.debug}.{number}")))
        for adapter in self._early_adapters:
            adapter.spawned_configuring()

    @pytest.hookimpl(trylast=True, specname="pytest_configure")
    def pytest_configure_last(self) -> None:
        reporters.mute_known(self._config)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionstart")
    def pytest_sessionstart_first(self) -> Generator[None]:
        reporters.mute_known(self._config)
        return (yield)

    @pytest.hookimpl(wrapper=True, specname="pytest_collection")
    def pytest_collection_around(self) -> Generator[None, Any, Any]:
        reporters.mute_around_the_loop(self._config)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._finish_collecting(session)
        flush_streams()
        line, environment = self._line, pytest.MonkeyPatch()
        environment.delenv(xdist.WORKER, raising=False)  # leaked processes are told apart by it
        try:
            suite = line.wait_for(PackedSuite).unpack()
            line.go_busy()
            self._config.stash[FILE_USES].begin_journal(suite.journal)
            if difference := self._difference(suite, session):
                line.post(Differs(difference))
                line.flush()
            else:
                self._put_in_order(suite, session)
                Service(session, self._settings, self._collection, line, self._invocation).serve(suite)
        except Closed as why:
            print(why, file=sys.stderr)
            pytest.exit(str(why), pytest.ExitCode.INTERRUPTED)
        finally:
            environment.undo()
            reporters.mute_the_end(self._config)
        session.testsfailed = 0
        return True

    def _difference(self, suite: Suite, session: pytest.Session) -> str:
        here, wanted = Counter(item.nodeid for item in session.items), Counter(suite.nodeids)
        whole = suite.deselected is not None
        extra = here - wanted - Counter(suite.deselected) if whole else Counter()
        lines = [
            f"{heading}: {nodeid}" if number < _MOST_NAMED else f"{heading}: {len(nodeids) - number} more"
            for heading, nodeids in (("only there", extra), ("missing there", wanted - here))
            for number, nodeid in zip(range(_MOST_NAMED + 1), nodeids, strict=False)
        ]
        problems = [f"{nodeid}:\n{text}" for nodeid, text in self._collection.errors.items()]
        if lines or (whole and len(problems) > suite.errors):
            return "\n".join(["it collects other tests than the main process does", *lines, *problems[:3]])
        return ""

    def _put_in_order(self, suite: Suite, session: pytest.Session) -> None:
        by_id = grouped_by(reversed(session.items), lambda item: item.nodeid)
        session.items[:] = [by_id[nodeid].pop() for nodeid in suite.nodeids]
        session.testsfailed = 0
