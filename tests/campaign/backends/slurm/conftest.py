import os

import pytest

from campaign.backends.slurm.sandbox import Sandbox, unavailable


@pytest.fixture(scope="session")
def sandbox():
    """Each test process has its own, so a test may fill it or take its controller down."""
    if problem := unavailable():
        give_up = pytest.fail if os.environ.get("REQUIRE_SLURM") == "1" else pytest.skip
        give_up(f"no Slurm sandbox: {problem}")
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def cluster(sandbox, project, monkeypatch):
    """The sandbox, as the Slurm of this process and of `project`. The test must leave its queue empty."""
    monkeypatch.setenv("SLURM_CONF", str(sandbox.conf))
    project.env["SLURM_CONF"] = str(sandbox.conf)
    yield sandbox
    sandbox.start_controller()
    left = [job for job in sandbox.queue("%i %j %T") if "outlast-" in job and "COMPLETING" not in job]
    sandbox.clear()
    assert not left
