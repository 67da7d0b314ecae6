import pytest
from hypothesis import settings

from harness import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.close()


def pytest_collection_modifyitems(items):
    for item in items:
        if not {"project", "suite", "sandbox", "chromium"}.isdisjoint(item.fixturenames):
            item.add_marker("processes")
