import os

import pytest

from remote.sshd import SSHD, Sshd


def serve(project, *settings):
    """The body of a fixture: a server that the project's `ssh` leads to."""
    if not SSHD:
        give_up = pytest.fail if os.environ.get("REQUIRE_SSHD") == "1" else pytest.skip
        give_up("sshd is not installed (Debian: openssh-server)")
    with Sshd(*settings) as server:
        project.env["PATH"] = f"{server.path}{os.pathsep}{project.env['PATH']}"
        yield server
