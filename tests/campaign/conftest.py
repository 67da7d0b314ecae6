import pytest

from campaign.support import CampaignProject, Repository


@pytest.fixture
def project(tmp_path):
    project = CampaignProject(tmp_path / "project")
    yield project
    project.close()


@pytest.fixture
def upstream(project):
    return Repository(project)
