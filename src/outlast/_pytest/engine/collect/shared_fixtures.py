"""Session fixtures that are set up once, in the main process."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence

import pytest

from outlast._pytest.compat import internals
from outlast._pytest.engine.events import ErrorOutsideTests, Events, Notice
from outlast._pytest.engine.interrupts import Interrupts


@contextlib.contextmanager
def set_up(
    items: Sequence[pytest.Item],
    names: Sequence[str],
    look: Callable[[str], None],
    interrupts: Interrupts,
    events: Events,
) -> Iterator[None]:
    def tear_down(name: str, action: Callable[[], None]) -> None:
        try:
            with interrupts.raising():
                action()
        except BaseException:
            events.emit(ErrorOutsideTests(f"shared fixture {name}", traceback.format_exc()))

    users = {name: _first_user(items, name) for name in names}
    with contextlib.ExitStack() as stack:
        for name, item in users.items():
            if item is not None:
                with interrupts.raising():
                    stack.callback(tear_down, name, internals.set_up_ahead(item, name))
                internals.forget_value(item, "worker_id")  # or every worker would be "master"
                look(f"the fixture {name}")
            else:
                events.emit(
                    Notice(f"{name} is not shared: no test to run has it as a fixture argument", True)
                )
        yield


def check_names(session: pytest.Session) -> None:
    """Refuse a flag that names no fixture. Names in the ini key may serve another part of the suite, and pass."""
    for name in session.config.option.outlast_share_fixture or ():
        if not internals.fixture_exists(session, name):
            raise pytest.UsageError(f"--outlast-share-fixture: no selected test can see a fixture {name!r}")


def _first_user(items: Sequence[pytest.Item], name: str) -> pytest.Item | None:
    for item in items:
        if definition := internals.fixture_definition(item, name):
            parametrised = internals.with_dependencies(item, name).intersection(
                getattr(getattr(item, "callspec", None), "params", ())
            )
            if definition.scope != "session" or parametrised:
                kind = "is parametrised" if parametrised else f"has {definition.scope} scope"
                raise pytest.UsageError(
                    f"--outlast-share-fixture: {name!r} {kind}; it must be a session fixture with one value"
                )
            if not item.get_closest_marker("skip"):
                return item
    return None
