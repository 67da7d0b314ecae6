"""Every use of another project's private parts: pytest's, its plugins' and CPython's. Runs in every process."""

import contextlib
import functools
import sys
from collections.abc import Iterator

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


@contextlib.contextmanager
def importing_outlast(config: pytest.Config) -> Iterator[None]:
    try:
        # pytest would rewrite our modules as a plugin's: at every start, where it cannot cache the result.
        hook: object = config.pluginmanager.rewrite_hook
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not hook])
            yield
    except (ImportError, AttributeError) as error:
        if "_pytest." not in str(error).replace("outlast._pytest", "") and "'_pytest'" not in str(error):
            raise
        raise _refusal(error) from None


def _refusal(error: Exception) -> pytest.UsageError:
    return pytest.UsageError(
        f"this release of outlast does not work with pytest {pytest.__version__}, whose internals have changed "
        f"({error}). Upgrade outlast, or use an earlier pytest."
    )


def check_internals(session: pytest.Session) -> None:
    """Refuse a pytest whose private parts have moved, before it can give a wrong result."""
    used: list[tuple[object, str]] = [(session, path) for path in _USED]
    for name, paths in _USED_OF_PLUGINS.items():
        if plugin := session.config.pluginmanager.get_plugin(name):
            used += [(plugin, path) for path in paths]
    used += [(item, "_report_sections") for item in session.items[:1]]
    try:
        for root, path in used:
            functools.reduce(getattr, path.split("."), root)
    except AttributeError as error:
        raise _refusal(error) from None
