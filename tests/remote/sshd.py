"""A real OpenSSH server on a loopback port, with keys that are made for it and thrown away.

It needs Debian's openssh-server. It lets in only the user who runs it, and reads none of that user's own files.
"""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import wait_until
from outlast._system.processes import signal_on_parent_death

SSHD = shutil.which("sshd", path=os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"]))
HOSTS = ("alpha", "beta")  # in its client's configuration; both lead here, and set MACHINE to their name


class Sshd:
    def __init__(self, *settings):
        """`settings` are lines of sshd_config, which go before the usual ones."""
        self._settings = "".join(f"{line}\n" for line in settings)

    def log(self):
        return (self.folder / "log").read_text()

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            here = self.folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="sshd-")))
            for key in ("host", "user"):
                subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", here / key], check=True)
            if os.geteuid() == 0:
                Path("/run/sshd").mkdir(exist_ok=True)  # as its service would; it refuses to start without
            self._start(undo)
            self._configure_client()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _start(self, undo):
        here, log = self.folder, self.folder / "log"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        # What a talkative login script does: a banner, an unfinished line, and a job that goes on printing.
        (here / "login").write_text(
            "echo 'Welcome to the cluster'; printf 'quota: \\377 90%%'\n"
            "(sleep 0.3; echo 'You have mail') &\n"
            'eval "exec $SSH_ORIGINAL_COMMAND"\n'
        )
        (here / "sshd_config").write_text(
            f"{self._settings}ListenAddress 127.0.0.1:{self.port}\n"
            f"HostKey {here}/host\nAuthorizedKeysFile {here}/user.pub\n"
            f"AllowUsers {getpass.getuser()}\nAuthenticationMethods publickey\nPidFile none\nStrictModes no\n"
            f"UsePAM no\nPermitUserRC no\nDisableForwarding yes\nAcceptEnv MACHINE TEST_PROJECT\n"
            f"SetEnv HOME={here}\nForceCommand . {here}/login\n"
        )
        server = subprocess.Popen(
            [SSHD, "-D", "-f", here / "sshd_config", "-E", log],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: signal_on_parent_death(signal.SIGTERM),
        )
        undo.callback(server.wait)
        undo.callback(server.terminate)
        wait_until(lambda: server.poll() is not None or (log.exists() and "listening" in log.read_text()))
        assert server.poll() is None, log.read_text()

    def _configure_client(self):
        here = self.folder
        (here / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {(here / 'host.pub').read_text()}")
        (here / "ssh_config").write_text(
            "".join(f"Host {host}\n  SetEnv MACHINE={host}\n" for host in HOSTS)
            + "Host behind-*\n  ProxyJump alpha\nHost behind-stranger\n  PubkeyAuthentication no\n"
            + "Host locked-out\n  ProxyJump stranger\n"
            + "Host stranger\n  PubkeyAuthentication no\n"
            + f"Host *\n  HostName 127.0.0.1\n  Port {self.port}\n  IdentityFile {here}/user\n  IdentitiesOnly yes\n"
            + f"  IdentityAgent none\n  UserKnownHostsFile {here}/known_hosts\n  SendEnv TEST_PROJECT\n"
            + "  KexAlgorithms curve25519-sha256\n"
        )
        # ssh finds its configuration through the password file, so this stands in for ~/.ssh/config.
        (here / "bin").mkdir()
        (here / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {here}/ssh_config "$@"\n')
        (here / "bin/ssh").chmod(0o700)
        self.path = str(here / "bin")  # to put first in PATH
