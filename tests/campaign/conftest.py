import pytest

from campaign.support import CampaignProject, Repository
from remote.fixtures import serve


@pytest.fixture
def project(tmp_path):
    project = CampaignProject(tmp_path / "project")
    yield project
    project.close()


@pytest.fixture
def upstream(project):
    return Repository(project)


@pytest.fixture
def sshd(project):
    yield from serve(project)
