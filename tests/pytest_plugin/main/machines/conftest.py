import os

import pytest

from campaign.backends.slurm.conftest import cluster, sandbox  # noqa: F401
from remote.sshd import SSHD, Sshd


@pytest.fixture
def sshd(suite):
    if not SSHD:
        give_up = pytest.fail if os.environ.get("REQUIRE_SSHD") == "1" else pytest.skip
        give_up("sshd is not installed (Debian: openssh-server)")
    with Sshd() as server:
        suite.env["PATH"] = f"{server.path}{os.pathsep}{suite.env['PATH']}"
        yield server
