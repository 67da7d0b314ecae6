"""Refusing a pytest whose private parts have moved, before it can give a wrong result."""

import functools

import pytest

# What the rest of this package reaches for, from the session.
_USED = (
    "_setupstate.teardown_exact",
    "_setupstate.stack",
    "_fixturemanager.getfixturedefs",
    "_initial_parts",
    "config._cleanup_stack",
    "config.pluginmanager._conftest_plugins",
    "config._parser._inidict",
    "config.pluginmanager._hookexec",
    "config.hook.pytest_runtest_logreport._remove_plugin",
)
_USED_OF_PLUGINS = {
    "capturemanager": ("_global_capturing", "item_capture"),
    "logging-plugin": ("report_handler.reset", "log_file_handler", "_log_cli_enabled"),
    "terminalreporter": ("_tw.width_of_current_line", "stats"),
}


def refusal(error: Exception) -> pytest.UsageError:
    return pytest.UsageError(
        f"this release of outlast does not work with pytest {pytest.__version__}, whose internals have changed "
        f"({error}). Upgrade outlast, or use an earlier pytest."
    )


def check(session: pytest.Session) -> None:
    used: list[tuple[object, str]] = [(session, path) for path in _USED]
    for name, paths in _USED_OF_PLUGINS.items():
        if plugin := session.config.pluginmanager.get_plugin(name):
            used += [(plugin, path) for path in paths]
    used += [(item, "_report_sections") for item in session.items[:1]]
    try:
        for root, path in used:
            functools.reduce(getattr, path.split("."), root)
    except AttributeError as error:
        raise refusal(error) from None
