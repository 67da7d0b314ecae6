from importlib.metadata import version

import pytest

from pytest_plugin.compat.plugins.trial import Trial


@pytest.fixture
def trial(request, suite):
    """The properties are for the table that `python -m compat.plugins` prints."""
    plugin, case, runner = request.param

    def record(name, value):
        request.node.user_properties.append((name, value))

    record("plugin", plugin or "all together")
    record("version", version(plugin) if plugin else "")
    record("case", case)
    record("runner", runner)
    return Trial(suite, plugin, case, runner, record)
