import pytest

from pytest_plugin.support import Suite


@pytest.fixture
def suite(tmp_path):
    suite = Suite(tmp_path / "suite")
    yield suite
    suite.close()
