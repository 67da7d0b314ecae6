from campaign.conftest import project, sshd, upstream  # noqa: F401 (fixtures)
from pytest_plugin.conftest import suite  # noqa: F401
