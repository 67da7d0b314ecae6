"""The private parts of pytest's terminal and its reports, and silencing the reporters in a worker."""

import functools
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, cast

import pytest
from pluggy import HookImpl

from outlast._pytest.common.output import redirected
from outlast._pytest.compat import hooks
from outlast._pytest.compat.known_plugins import Needs, is_known, needs
from outlast._pytest.ipc.messages import Report
from outlast._pytest.ipc.pickling import pack, shown, unpack
from outlast._system.unpatched import real

# Objects that write one record of the whole run. Under xdist they are never made in a worker, but a fork has them.
_PYTESTS_OWN = ("_pytest.cacheprovider", "_pytest.junitxml", "_pytest.stepwise", "_pytest.terminal")
_COLLECTING = ("pytest_make_collect_report", "pytest_collection_modifyitems")
RESULT_HOOKS = ("pytest_runtest_logstart", "pytest_runtest_logreport", "pytest_runtest_logfinish")
_REPORTING = (*RESULT_HOOKS, "pytest_collectreport", "pytest_warning_recorded", "pytest_keyboard_interrupt")


def mute_known(config: pytest.Config) -> None:
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    live = output_is_live(config)
    for plugin in config.pluginmanager.get_plugins():
        if plugin is terminal:
            # Output that shows as it happens needs the test's name before it.
            kept = ["pytest_runtest_logstart"] if live and terminal.showlongtestinfo else []
            hooks.mute(config, plugin, lambda name, kept=kept: name not in kept)  # type: ignore[misc]
        elif type(plugin).__module__ in _PYTESTS_OWN:
            hooks.mute(config, plugin, lambda name: name not in _COLLECTING)
        elif needs(plugin, Needs.MUTING) and not isinstance(plugin, ModuleType):
            hooks.mute(config, plugin, _REPORTING.__contains__)


def mute_around_the_loop(config: pytest.Config) -> None:
    """Keep pytest-cov and its like from writing reports when the loop ends in an agent, which has run no test."""
    for plugin in config.pluginmanager.get_plugins():
        if needs(plugin, Needs.NO_WORKER):
            hooks.mute(config, plugin, "pytest_runtestloop".__eq__)


def mute_the_end(config: pytest.Config) -> None:
    """Keep known plugins from ending the session in an agent, where they would only overwrite files."""
    for plugin in config.pluginmanager.get_plugins():
        if is_known(plugin) and hooks.package_of(plugin) != "_pytest":
            hooks.mute(config, plugin, ("pytest_sessionfinish", "pytest_unconfigure").__contains__)


def silence(config: pytest.Config, implementation: HookImpl) -> None:
    """Discard what a hook prints about a result, since the main process prints it too.

    xdist's workers have no stdout.
    """
    if implementation.plugin is not config.pluginmanager.get_plugin("terminalreporter"):
        nowhere = real.open(os.devnull, os.O_WRONLY)
        hooks.surround(implementation, lambda: redirected(nowhere))


def hide_nodes_from_terminal(config: pytest.Config) -> None:
    """Keep `report.node` from the terminal, which with -v would print in xdist's layout and not pytest's."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    for implementation in hooks.implementations(config, "pytest_runtest_logreport"):
        if getattr(terminal, "showlongtestinfo", False) and implementation.plugin is terminal:
            hooks.replace(implementation, functools.partial(_without_node, implementation.function))


def _without_node(log: Callable[[Any], object], report: Any) -> None:
    node = vars(report).pop("node", None)
    log(report)
    if node:
        report.node = node


def output_is_live(config: pytest.Config) -> bool:
    """Whether what tests print or log goes to the terminal as it happens."""
    if getattr(config.option, "capture", "no") in ("no", "tee-sys"):
        return True
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    return bool(plugin and plugin._log_cli_enabled())


def start_new_line(terminal: pytest.TerminalReporter) -> None:
    terminal.ensure_newline()
    if terminal._tw.width_of_current_line:
        terminal._tw.line()


def forget_current_file(terminal: pytest.TerminalReporter) -> None:
    """Its line of dots has been ended, and `write_line` would end it again."""
    terminal.currentfspath = None


class HeldFlush:
    """Within this, the terminal does not flush after every result."""

    def __init__(self, config: pytest.Config) -> None:
        self._terminal = getattr(config.pluginmanager.get_plugin("terminalreporter"), "__dict__", {})

    def __enter__(self) -> None:
        self._terminal["flush"] = lambda: None

    def __exit__(self, *_: object) -> None:
        del self._terminal["flush"]


def subtest_of(report: Report) -> Any:
    """The message and arguments of the subtest that this report is for, if it is for one."""
    return report.get("_subtest.context")


def message_of(report: Report) -> str:
    """The exception's message, or the reason of a skip or a death, without any traceback."""
    cause = report["longrepr"]
    if isinstance(cause, dict):
        return str((cause.get("reprcrash") or {}).get("message", ""))
    return str(cause[2] if isinstance(cause, tuple | list) else cause)


def text_of(report: Report) -> str:
    """The failure as pytest would print it."""
    if not isinstance(report["longrepr"], dict):
        return str(report["longrepr"])
    return pytest.TestReport._from_json(unpack(pack(report))).longreprtext


def brief_text_of(report: Report) -> str:
    """An exception's places and message, without any source."""
    entries = report["longrepr"]["reprtraceback"]["reprentries"]
    places = filter(None, (entry["data"].get("reprfileloc") for entry in entries))
    return "\n".join([*(f"{place['path']}:{place['lineno']}" for place in places), message_of(report)])


def annotate_failure(report: Report, prefix: str, heading: str, sections: Sequence[tuple[str, str]]) -> None:
    """Put `prefix` before a failure's message, `heading` above its traceback, and titled `sections` below."""
    cause = report["longrepr"]
    if not isinstance(cause, dict):
        first, _, rest = str(cause).partition("\n")
        below = [f"{f' {title} ':-^80}\n{text}".rstrip() for title, text in sections]
        parts = [f"{prefix}{first}", heading, rest.strip("\n"), *below]
        report["longrepr"] = "\n\n".join(filter(None, parts))
        return
    chain = cause["chain"] or [(cause["reprtraceback"], cause["reprcrash"], None)]
    for crash in {id(each): each for each in (cause["reprcrash"], chain[-1][1]) if each}.values():
        crash["message"] = prefix + crash["message"]
    if heading:
        entry = {"type": "ReprEntryNative", "data": {"lines": [f"{heading}\n"]}}
        chain[0][0]["reprentries"] = [entry, *chain[0][0]["reprentries"]]
    cause["sections"] = [*cause["sections"], *((title, text, "-") for title, text in sections)]


def serialise(config: pytest.Config, report: pytest.TestReport) -> Report:
    try:
        data: Report = config.hook.pytest_report_to_serializable(config=config, report=report)
    except Exception:  # a plugin's own kind of traceback, say
        report.longrepr = str(report.longrepr)
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
    if isinstance(data["longrepr"], str) and not isinstance(report.longrepr, str):
        # The short summary would take a plain string's first line for the message.
        data["longrepr"] = shown(data["longrepr"])
    return data


def rebuild(config: pytest.Config, data: Report) -> pytest.TestReport:
    cause = data["longrepr"]
    # A copy, since the hook takes a traceback apart. `copy.deepcopy` is several times slower.
    traceback = unpack(pack(cause)) if isinstance(cause, dict) else None
    report: Any = config.hook.pytest_report_from_serializable(
        config=config, data=data | {"longrepr": traceback}
    )
    report.longrepr = report.longrepr or cause
    if subtest := subtest_of(data):
        report.context.kwargs.update(subtest["kwargs"])  # which the hook has quoted a second time
    return cast(pytest.TestReport, report)
