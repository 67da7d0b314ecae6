from campaign.conftest import project, upstream  # noqa: F401 (fixtures)
from pytest_plugin.conftest import suite  # noqa: F401
