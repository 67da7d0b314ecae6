"""pytest's and pluggy's private parts, other than those of its reporters."""

import contextlib
import faulthandler
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from _pytest import skipping, threadexception, unraisableexception, warnings
from _pytest.faulthandler import fault_handler_stderr_fd_key

from outlast._pytest.compat.capture import captured

Teardown = Callable[[Any], None]


def last_failures(config: pytest.Config) -> list[str]:
    """The node ids that `--lf` would run: those that failed in any run, even one without outlast."""
    cache = getattr(config, "cache", None)
    return list(cache.get("cache/lastfailed", {})) if cache else []


def cache(config: pytest.Config) -> pytest.Cache | None:
    """`config.cache`, also before pytest has made it."""
    if hasattr(config, "cache") or not config.pluginmanager.has_plugin("cacheprovider"):
        return getattr(config, "cache", None)
    return pytest.Cache(pytest.Cache.cache_dir_from_config(config, _ispytest=True), config, _ispytest=True)


def default_options(config: pytest.Config) -> dict[str, Any]:
    return vars(config._parser.parse_known_args([]))


def ini_value(config: pytest.Config, key: str) -> Any:
    try:
        return config.getini(key)
    except (TypeError, ValueError, pytest.UsageError) as error:
        # In a native TOML table pytest refuses `outlast_jobs = 4`, for a key that can also say "auto".
        value = getattr(getattr(config, "_inicfg", {}).get(key), "value", None)
        if config._parser._inidict[key][1] == "string" and type(value) in (int, float):
            return str(value)
        raise pytest.UsageError(f"{key}: {error}") from None


def is_marked_for_rewriting(config: pytest.Config, module: str) -> bool:
    """Whether the module is a plugin's, or was given to `pytest.register_assert_rewrite`."""
    marked = getattr(config.pluginmanager.rewrite_hook, "_must_rewrite", ())
    return any(module == name or module.startswith(f"{name}.") for name in marked)


def surround_conftest_imports(
    config: pytest.Config,
    patch: pytest.MonkeyPatch,
    context: Callable[[Path], contextlib.AbstractContextManager[None]],
) -> None:
    manager = config.pluginmanager
    import_conftest = manager._importconftest

    def surrounded(path: Path, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        with contextlib.nullcontext() if manager.has_plugin(str(path)) else context(path):
            return import_conftest(path, *arguments, **keywords)

    patch.setitem(vars(manager), "_importconftest", surrounded)


def restore_faulthandler(config: pytest.Config, was_enabled: bool) -> None:
    """Have the stacks of a crash go where pytest has sent them or, failing that, where Python had."""
    stderr = config.stash.get(fault_handler_stderr_fd_key, 2 if was_enabled else None)
    if stderr is None:
        faulthandler.disable()
    else:
        faulthandler.enable(stderr)


# Set-up and teardown


def intercept_teardown(session: pytest.Session, replacement: Teardown) -> Teardown:
    """Replace pytest's teardown.

    Returns the original, which tears down all but its argument and that node's ancestors.
    """
    state: Any = session._setupstate
    original: Teardown = state.teardown_exact
    state.teardown_exact = replacement
    return original


def fixture_definition(item: pytest.Item, name: str) -> Any:
    """The fixture that `name` means to this test, if the test asks for it."""
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).get(name)
    return definitions[-1] if definitions else None


def with_dependencies(item: pytest.Item, name: str) -> set[str]:
    found = [name]
    for each in found:
        found += set(getattr(fixture_definition(item, each), "argnames", ())).difference(found)
    return set(found)


def fixture_exists(session: pytest.Session, name: str) -> bool:
    holders = {item.parent for item in session.items if item.parent}
    return any(session._fixturemanager.getfixturedefs(name, holder) for holder in holders)


def set_up_ahead(item: Any, name: str) -> Callable[[], None]:
    """Fill a session fixture's cache, out of reach of the session's own teardown. Returns its teardown."""
    session, state = item.session, item.session._setupstate
    state.setup(session)
    state.stack[item] = ([], None)  # as if it were under way, but without its other fixtures
    # An error is cached too, and each test that asks for the fixture then reports it.
    with (
        warnings.catch_warnings_for_item(config=item.config, ihook=item.ihook, when="runtest", item=item),
        captured(item, "setup"),
        contextlib.suppress(Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception),
    ):
        item._request.getfixturevalue(name)
    held = state.stack[session]
    state.stack[session] = ([], None)
    state.teardown_exact(None)
    item._initrequest()

    def tear_down() -> None:
        state.stack[session] = held
        state.teardown_exact(None)

    return tear_down


def forget_value(item: pytest.Item, name: str) -> None:
    """Have a fixture that needs no teardown set up anew, while those that depend on it keep their values."""
    if definition := fixture_definition(item, name):
        definition.cached_result = None
        definition._finalizers.clear()


def skip_reason(item: pytest.Item) -> str | None:
    """The reason for which the test's markers would skip it in this process, if they would."""
    with contextlib.suppress(Exception, pytest.fail.Exception):  # a condition that cannot be evaluated
        if skip := skipping.evaluate_skip_marks(item):
            return skip.reason
    return None


def forget_output(item: pytest.Item) -> None:
    item._report_sections.clear()


# What a worker must have of its own


def base_temp(config: Any) -> Path | None:
    factory = getattr(config, "_tmp_path_factory", None)
    return factory.getbasetemp() if factory else None


def move_base_temp(config: Any, folder: Path) -> None:
    factory = config._tmp_path_factory
    factory._basetemp, factory._given_basetemp = None, folder


def own_cleanups(config: pytest.Config) -> contextlib.ExitStack:
    """Set aside what `config.add_cleanup` has been given so far. Returns the stack that takes later ones."""
    inherited, config._cleanup_stack = config._cleanup_stack, contextlib.ExitStack()
    config.stash[pytest.StashKey[object]()] = inherited  # freeing it would run generators' `finally` blocks
    return config._cleanup_stack


def garbage_can_fail_the_run() -> bool:
    """Whether the filters make an error of what a finaliser raises or warns of, as `-W error` does."""
    return any(
        action == "error" and issubclass(pytest.PytestUnraisableExceptionWarning, category)
        for action, _, category, _, _ in sys.modules["warnings"].filters
    )


def raise_late_errors(config: pytest.Config) -> None:
    """What pytest does last: report errors in finalisers and threads, as the warning filters say."""
    if unraisableexception.unraisable_exceptions in config.stash:
        gc.collect()
        unraisableexception.collect_unraisable(config)
    if threadexception.thread_exceptions in config.stash:
        threadexception.collect_thread_exception(config)


def append_to_log_file(config: pytest.Config) -> None:
    """Have this process append to `--log-file`, which spawned workers open again."""
    import fcntl

    if plugin := config.pluginmanager.get_plugin("logging-plugin"):
        stream = plugin.log_file_handler.stream
        fcntl.fcntl(stream, fcntl.F_SETFL, fcntl.fcntl(stream, fcntl.F_GETFL) | os.O_APPEND)
