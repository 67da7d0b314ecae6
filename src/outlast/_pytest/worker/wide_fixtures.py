"""Whose time it is when a fixture of a class, module or session is set up or torn down."""

import contextlib
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import CALL_SINCE, FIRST_USER, INDEX, PHASE, SINCE, Phase
from outlast._pytest.worker.forwarder import Forwarder
from outlast._pytest.worker.overwrites import Overwrites
from outlast._system.unpatched import real

if TYPE_CHECKING:
    from outlast._pytest.worker.stretches import Stretches


class WideFixtures:
    """A plugin that times such fixtures.

    A plain run sets each up once, so only its first user has to allow for that.
    """

    def __init__(
        self, items: Sequence[pytest.Item | None], forwarder: Forwarder, stretches: "Stretches | None"
    ) -> None:
        self._items, self._forwarder, self._stretches = items, forwarder, stretches

    def connect(self, row: "memoryview[float]", overwrites: Overwrites, spec: WorkerSpec) -> None:
        self._row, self._overwrites, self._spec = row, overwrites, spec

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        instance = (fixturedef.argname, request.node.nodeid, request.param_index)
        start = real.monotonic()
        try:
            with (
                self._overwrites.setting_up(f"{instance}"),
                self._clock_stopped(fixturedef.argname, request.node),
            ):
                return (yield)
        finally:
            self._forwarder.details.fixtures.append((instance, real.monotonic() - start))
            fixturedef.addfinalizer(functools.partial(self._before_teardown, instance))
            if self._stretches and fixturedef.scope in ("package", "session"):
                self._stretches.note_wide_fixture(real.monotonic() - start)
                fixturedef.addfinalizer(self._stretches.note_wide_teardown)

    @contextlib.contextmanager
    def _clock_stopped(self, fixture: str, scope: pytest.Collector) -> Iterator[None]:
        """Stop the test's clock meanwhile, unless it is the fixture's first user, whose limit holds instead."""
        row, start = self._row, real.monotonic()
        phase, since = row[PHASE], row[SINCE]
        is_timed = self._spec.has_timeouts and phase in (Phase.SETUP, Phase.CALL)
        first = self._first_user(fixture, scope) if is_timed else None
        if first is None:
            yield
            return
        row[FIRST_USER], row[SINCE], row[PHASE] = first, start, Phase.OTHERS_SETUP
        try:
            yield
        finally:
            spent = real.monotonic() - start
            row[CALL_SINCE] += spent
            row[SINCE], row[PHASE] = since + spent, phase

    def _first_user(self, fixture: str, scope: pytest.Collector) -> int | None:
        """The index of the first test that uses it, or None for the running test. -1 is another that cannot be told."""
        index = int(self._row[INDEX])
        item = self._items[index]
        if self._spec.only_files or fixture not in getattr(item, "fixturenames", ()):
            return -1 if self._spec.is_replacement else None
        start = 0
        if not isinstance(scope, pytest.Session):
            start = index
            while start and (before := self._items[start - 1]) and scope in before.iter_parents():
                start -= 1
        for earlier in range(start, index):
            other = self._items[earlier]
            uses_it = fixture in getattr(other, "fixturenames", ())
            if uses_it and _parameter(other, fixture) == _parameter(item, fixture):
                return earlier
        return None

    def _before_teardown(self, instance: tuple[str, str, int]) -> None:
        self._overwrites.enter(f"the teardown of {instance}", saves=True)
        item = self._items[int(self._row[INDEX])]
        if self._row[PHASE] == Phase.TEARDOWN and instance[0] not in getattr(item, "fixturenames", ()):
            self._row[PHASE], self._forwarder.details.others_teardown = Phase.OTHERS_TEARDOWN, True


def _parameter(item: pytest.Item | None, fixture: str) -> int | None:
    indices: dict[str, int] = getattr(getattr(item, "callspec", None), "indices", {})
    return indices.get(fixture)
