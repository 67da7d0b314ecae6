from campaign.conftest import project, upstream  # noqa: F401 (fixtures)
from suite.conftest import suite  # noqa: F401
