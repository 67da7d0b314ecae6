import pytest


@pytest.fixture(autouse=True)
def worker_for_each_file(suite):
    """However slowly workers start on a busy machine."""
    suite.write(
        "../plugins/credited.py", "from outlast._pytest.engine.affected import credit\ncredit._AT_FIRST = 1e6"
    )
    suite.env |= {"PYTHONPATH": str(suite.root.with_name("plugins")), "PYTEST_PLUGINS": "credited"}


@pytest.fixture(autouse=True)
def children_are_no_suspects(suite):
    """Other tests open connections on this machine meanwhile."""
    suite.env["PYTEST_ADDOPTS"] = "-o outlast_ignore_connections=children"
