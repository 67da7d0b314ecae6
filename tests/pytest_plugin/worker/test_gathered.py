"""Telling whether what a hook reads has changed."""

from types import SimpleNamespace

import pytest

from outlast._pytest.worker import gathered

SESSION = SimpleNamespace(config=None)


class Base:
    on_the_class = 0

    def total(self):
        return self.on_the_class + len(self.deep.items)


class Plugin(Base):
    def __init__(self):
        self.deep, self.unread = SimpleNamespace(items=[]), 0

    def finish(self):
        return self.total()


@pytest.mark.parametrize(
    ("change", "seen"),
    [
        (lambda plugin, _: plugin.deep.items.append(1), True),
        (lambda _, patch: patch.setattr(Base, "on_the_class", 1), True),
        (lambda plugin, _: setattr(plugin, "unread", 1), False),
    ],
)
def test_only_what_the_hook_reads_counts(monkeypatch, change, seen):
    plugin = Plugin()
    before = gathered.snapshot(plugin.finish, SESSION, set())
    change(plugin, monkeypatch)
    assert (gathered.snapshot(plugin.finish, SESSION, set()) != before) == seen


def test_a_dictionarys_items_are_not_the_sessions():
    session, servers = SimpleNamespace(config=None, items=[]), {}
    hooks = [lambda session: servers.items(), lambda session: session.items]
    before = [gathered.snapshot(hook, session, set()) for hook in hooks]
    session.items.append(1)
    assert [
        gathered.snapshot(hook, session, set()) != then for hook, then in zip(hooks, before, strict=True)
    ] == [False, True]


def test_a_lazy_objects_code_is_never_run():
    class Lazy:
        __dict__ = property(lambda _: pytest.fail("woken"))

        def __getattribute__(self, _):
            pytest.fail("woken")

    lazy = Lazy()
    first, second = (gathered.snapshot(lambda: lazy.value, SESSION, set()) for _ in range(2))
    assert first == second


def test_a_hook_that_reaches_a_whole_library_is_given_up_on():
    """With a look for each name in each object, this would not end."""
    code = "lambda: (objects, " + ", ".join(f"name{number}" for number in range(20_000)) + ")"
    hook = eval(code, {"objects": [SimpleNamespace() for _ in range(30_000)]})
    assert gathered.snapshot(hook, SESSION, set()) != gathered.snapshot(hook, SESSION, set())
