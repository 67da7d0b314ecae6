"""The private parts of pytest's terminal and its reports, and silencing the reporters in a worker."""

from typing import Any

import pytest

from outlast._pytest.ipc.messages import Report

# Objects that write one record of the whole run. Under xdist they are never made in a worker, but a fork has them.
_REPORTERS = (
    "_pytest.cacheprovider",
    "_pytest.junitxml",
    "_pytest.stepwise",
    "_pytest.terminal",
    "pytest_html.",
    "pytest_instafail",
    "pytest_reportlog.",
    "pytest_sugar",
)


def mute_all(config: pytest.Config) -> None:
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    live = getattr(config.option, "capture", "no") in ("no", "tee-sys") or _logs_are_live(config)
    for plugin in config.pluginmanager.get_plugins():
        if plugin is terminal:
            # Output that shows as it happens needs the test's name before it.
            named = live and terminal.showlongtestinfo
            _mute(config, plugin, keep=("pytest_runtest_logstart",) if named else ())
        elif type(plugin).__module__.startswith(_REPORTERS):
            _mute(config, plugin, keep=("pytest_make_collect_report", "pytest_collection_modifyitems"))


def _mute(config: pytest.Config, plugin: object, keep: tuple[str, ...] = ()) -> None:
    """Stop calling a plugin's hooks, but leave it for others to find by name."""
    for hook in config.pluginmanager.get_hookcallers(plugin) or ():
        if hook.name not in keep:
            hook._remove_plugin(plugin)


def _logs_are_live(config: pytest.Config) -> bool:
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    return bool(plugin and plugin._log_cli_enabled())


def start_new_line(terminal: pytest.TerminalReporter) -> None:
    terminal.ensure_newline()
    if terminal._tw.width_of_current_line:
        terminal._tw.line()


class HeldFlush:
    """Within this, the terminal does not flush after every result."""

    def __init__(self, config: pytest.Config) -> None:
        self._terminal = getattr(config.pluginmanager.get_plugin("terminalreporter"), "__dict__", {})

    def __enter__(self) -> None:
        self._terminal["flush"] = type(None)

    def __exit__(self, *_: object) -> None:
        del self._terminal["flush"]


def subtest_of(report: Report) -> Any:
    """The message and arguments of the subtest that this report is for, if it is for one."""
    return report.get("_subtest.context")
