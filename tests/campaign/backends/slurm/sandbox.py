"""A real two-node Slurm cluster that lives in a temporary folder and listens on loopback only.

`with Sandbox() as cluster:` runs one; this file as a script runs one until Ctrl-C. Any number can
run at once. It needs root and Debian's slurmctld, slurmd, slurm-client and munge, and installs nothing.

Nodes `n1` (feature `red`) and `n2` (`blue`) each claim 4 CPUs, 4000 MB and 2 GPUs. The partitions are
`main` (both, the default), `short` (`n2`, five minutes at most) and the hidden `secret`. There is no accounting.
"""

import contextlib
import ipaddress
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from outlast._system.processes import signal_on_parent_death

PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
NODES = {"n1": "red", "n2": "blue"}
PATIENCE = 60


def unavailable():
    """Why this machine cannot run a sandbox, if it cannot."""
    programs = ("slurmctld", "slurmd", "sbatch", "munged")
    if absent := [name for name in programs if not shutil.which(name, path=PATH)]:
        return f"{', '.join(absent)} not installed (Debian: slurmctld slurmd slurm-client munge)"
    if os.geteuid() != 0:
        return "its daemons need root"
    try:
        if ipaddress.ip_address(_address()).is_loopback:
            return None
    except OSError:
        pass
    return f"the host name {socket.gethostname()} must resolve to a loopback address"


def _address():
    # Told not to listen everywhere, Slurm listens on this address whatever else it is told.
    return socket.gethostbyname(socket.gethostname())


class Sandbox:
    def __init__(self, *settings):
        """`settings` are further lines of slurm.conf, such as `MinJobAge=2`."""
        self._settings = settings
        self._daemons = {}

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            # Not under pytest's tmp_path: the sockets made here need short paths.
            self.folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
            self.conf = self.folder / "slurm.conf"
            self.env = {"PATH": PATH, "SLURM_CONF": str(self.conf)}
            self._configure(self._reserve_ports(undo))
            undo.callback(self._stop_all)
            self._start_all()
            undo.callback(self.clear)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def ask(self, *argv):
        """The output of a Slurm command, which must succeed."""
        done = self._call(*argv)
        assert done.returncode == 0, f"{argv}: {done.stderr}"
        return done.stdout

    def queue(self, fields="%i"):
        """A line for each job that has not ended."""
        return self.ask("squeue", "--noheader", "--all", f"--format={fields}").splitlines()

    def clear(self):
        """End every job. Only the cluster can: jobs outlive its daemons."""
        self.start_controller()
        if jobs := self.queue():
            self._call("scancel", "--quiet", *jobs)
            self._wait("its jobs to end", lambda: not self.queue())

    def stop_controller(self):
        """Begin an outage. Jobs go on running."""
        self._stop("slurmctld")

    def start_controller(self, forget=False):
        """End an outage. With `forget`, the controller has lost its jobs and its count of ids."""
        if "slurmctld" not in self._daemons:
            self._start("slurmctld", "slurmctld", "-D", "-f", self.conf, *["-c"] * forget)
            self._wait("the controller", lambda: "is UP" in self._call("scontrol", "ping").stdout)

    def _call(self, *argv):
        return subprocess.run(
            argv, env=self.env, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    def _reserve_ports(self, undo):
        """A free port for each daemon, below the range that the kernel hands out."""
        ports = []
        while len(ports) <= len(NODES):
            port = random.SystemRandom().randrange(20_000, 30_000)
            # The abstract socket keeps other sandboxes off the port, also during an outage.
            reservation = undo.enter_context(socket.socket(socket.AF_UNIX))
            with contextlib.suppress(OSError), socket.socket() as probe:
                reservation.bind(f"\0outlast-sandbox-{port}")
                probe.bind((_address(), port))
                ports.append(port)
        return ports

    def _configure(self, ports):
        here, host, address = self.folder, socket.gethostname().partition(".")[0], _address()
        settings = {
            "ClusterName": "sandbox",
            "SlurmUser": "root",
            "SlurmctldHost": f"{host}({address})",
            "SlurmctldPort": ports[0],
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            # A requeued job waits for its old credential to expire.
            "AuthInfo": f"socket={here}/munge.socket,cred_expire=10",
            "StateSaveLocation": here / "state",
            "SlurmdSpoolDir": here / "%n",
            "SlurmctldPidFile": here / "slurmctld.pid",
            "SlurmdPidFile": here / "%n.pid",
            "SlurmctldLogFile": here / "slurmctld.log",
            "SlurmdLogFile": here / "%n.log",
            "PlugStackConfig": os.devnull,
            "MailProg": shutil.which("true"),
            "GresTypes": "gpu",
            "MpiDefault": "none",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
            "ReturnToService": 2,
            "KillWait": 2,
            "MessageTimeout": 5,  # how long a command blocks in an outage
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        for (node, feature), port in zip(NODES.items(), ports[1:], strict=True):
            (here / node).mkdir()
            lines.append(
                f"NodeName={node} NodeHostname={host} NodeAddr={address} Port={port} "
                f"CPUs=4 RealMemory=4000 Gres=gpu:fake:2 Features={feature}"
            )
        lines += [
            "PartitionName=main Nodes=ALL Default=YES",
            "PartitionName=short Nodes=n2 MaxTime=5",
            "PartitionName=secret Nodes=n1 Hidden=YES",
            *self._settings,
        ]
        self.conf.write_text("\n".join(lines) + "\n")
        # Any device files will do: without cgroups, Slurm only checks that they exist, and sets variables.
        (here / "gres.conf").write_text(
            "Name=gpu Type=fake File=/dev/null\nName=gpu Type=fake File=/dev/zero\n"
        )
        (here / "state").mkdir()
        # slurmd loads a cgroup plugin even when nothing uses it. Keep it off the machine's own hierarchy.
        (here / "cgroup").mkdir()
        (here / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={here}/cgroup\n")
        (here / "munge.key").touch(0o600)
        (here / "munge.key").write_bytes(os.urandom(128))

    def _start_all(self):
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        paths = [f"--{flag}={self.folder}/munge.{suffix}" for flag, suffix in files.items()]
        # Without --force, munged refuses a folder that others cannot enter.
        self._start("munged", "munged", "--foreground", "--force", f"--origin={_address()}", *paths)
        self._wait("munged", (self.folder / "munge.socket").exists)
        self.start_controller()
        for node in NODES:
            self._start(node, "slurmd", "-D", "-f", self.conf, "-N", node)
        states = ("sinfo", "--noheader", "--Node", "--partition=main", "--format=%t")
        self._wait("its nodes", lambda: self._call(*states).stdout.split() == ["idle"] * len(NODES))

    def _start(self, name, *argv):
        with (self.folder / f"{name}.out").open("ab") as output:
            self._daemons[name] = subprocess.Popen(
                argv,
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C must leave them up, to end the jobs
                preexec_fn=lambda: signal_on_parent_death(signal.SIGTERM),
            )

    def _stop(self, *names):
        daemons = [self._daemons.pop(name) for name in names if name in self._daemons]
        for daemon in daemons:
            daemon.terminate()
        for daemon in daemons:
            try:
                daemon.wait(10)
            except subprocess.TimeoutExpired:
                daemon.kill()
                daemon.wait()

    def _stop_all(self):
        self._stop(*NODES, "slurmctld")
        self._stop("munged")

    def _wait(self, what, condition):
        give_up = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > give_up or any(each.poll() is not None for each in self._daemons.values()):
                logs = [f"{path.name}:\n{path.read_text()[-1500:]}" for path in self.folder.glob("*.out")]
                raise RuntimeError("\n".join([f"The Slurm sandbox waited in vain for {what}.", *logs]))
            time.sleep(0.05)


if __name__ == "__main__":
    if problem := unavailable():
        raise SystemExit(f"No Slurm sandbox: {problem}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Sandbox() as sandbox:
        print(f"export SLURM_CONF={sandbox.conf}  # in another terminal; Ctrl-C ends the cluster", flush=True)
        signal.pause()
