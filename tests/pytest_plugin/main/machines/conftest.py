import pytest

from campaign.backends.slurm.conftest import cluster, sandbox  # noqa: F401
from remote.fixtures import serve


@pytest.fixture
def sshd(suite):
    yield from serve(suite)
