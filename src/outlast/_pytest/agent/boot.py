"""An agent's start: from its first message to `pytest.main`."""

import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from outlast._pytest.agent.line import Line
from outlast._pytest.agent.plugin import AgentPlugin
from outlast._pytest.compat import absent_paths, plugin_objects
from outlast._pytest.engine.agent_messages import Invocation
from outlast._pytest.options import PLUGIN_NAME
from outlast._remote.connection import Closed


class _Boot:
    def __init__(self, line: Line, invocation: Invocation) -> None:
        self._line, self._invocation = line, invocation

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        absent_paths.hide(parser, self._invocation.absent_paths)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        """Register the agent's plugin, before the entry point would register the main process's under that name."""
        early_config.pluginmanager.register(
            AgentPlugin(early_config, self._line, self._invocation), PLUGIN_NAME
        )
        return (yield)


def main() -> None:
    line = Line()
    try:
        invocation = line.wait_for(Invocation)
        line.go_busy()
    except Closed:
        sys.exit(1)
    sys.argv[:] = invocation.argv
    sys.path[:0] = [entry for entry in map(os.path.abspath, invocation.path) if entry not in sys.path]
    # ssh activates no environment, and tests expect its programs.
    scripts, search = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    if scripts not in search.split(os.pathsep):
        os.environ["PATH"] = f"{scripts}{os.pathsep}{search}"
    given = plugin_objects.rebuild(invocation.plugins)
    sys.exit(pytest.main(invocation.arguments, plugins=[_Boot(line, invocation), *given]))
