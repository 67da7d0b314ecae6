"""Running only the named tests."""

from collections.abc import Sequence

import pytest


def keep_only(session: pytest.Session, nodeids: Sequence[str]) -> None:
    others = {item.nodeid: item for item in session.items}
    missing = [nodeid for nodeid in nodeids if nodeid not in others]
    if missing and not session.testsfailed:  # or else pytest shows the error in collection that explains it
        raise pytest.UsageError(f"--outlast-only: no selected test has the id {missing[0]}")
    session.items[:] = [others.pop(nodeid) for nodeid in nodeids if nodeid in others]
    if others:
        session.config.hook.pytest_deselected(items=list(others.values()))
