"""Running a part of the suite: one shard, or the named tests."""

import hashlib
from collections.abc import Sequence

import pytest

from outlast._pytest.main.collect.markers import read_tests
from outlast._pytest.main.settings import Settings, Shard


def keep_shard(config: pytest.Config, items: list[pytest.Item], settings: Settings, shard: Shard) -> None:
    """A test's part depends on nothing but its own id or group.

    Dealing tests out in turn would give more equal parts, but one machine that collects a test more than the
    others, for a second GPU say, would shift every later test and silently lose some.
    """
    kept: list[pytest.Item] = []
    others: list[pytest.Item] = []
    for test in read_tests(items, settings):
        digest = hashlib.sha256(str(test.group or test.item.nodeid).encode(errors="replace")).digest()
        (kept if int.from_bytes(digest[:8]) % shard.parts == shard.number - 1 else others).append(test.item)
    items[:] = kept
    if others:
        config.hook.pytest_deselected(items=others)


def keep_only(session: pytest.Session, nodeids: Sequence[str]) -> None:
    others = {item.nodeid: item for item in session.items}
    missing = [nodeid for nodeid in nodeids if nodeid not in others]
    if missing and not session.testsfailed:  # or else pytest shows the error in collection that explains it
        raise pytest.UsageError(f"--outlast-only: no selected test has the id {missing[0]}")
    session.items[:] = [others.pop(nodeid) for nodeid in nodeids if nodeid in others]
    if others:
        session.config.hook.pytest_deselected(items=list(others.values()))
