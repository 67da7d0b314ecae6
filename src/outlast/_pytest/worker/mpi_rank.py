"""The program that an MPI launcher starts for each rank: a parent, and a spawned worker as its child.

A launcher says neither which rank has died nor how, and kills the rest at once. So the parent writes its child's id
and exit status into the status row, and stays until all ranks have gone. The launcher then notices nothing meanwhile.
"""

import os
import signal
import socket
import sys
from pathlib import Path

from outlast._pytest.ipc import orphans, pickling
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import RANK_CODE, RANK_EXITED, RANK_PID, Scratch
from outlast._pytest.options import MPI_RANKS
from outlast._pytest.worker import spawned
from outlast._system import processes
from outlast._system.unpatched import real

_LOOK_EVERY = 1.0  # seconds


def main(spec_file: str) -> None:
    """`spec_file` has the specs of all the ranks."""
    try:
        specs: list[WorkerSpec] = pickling.unpack(Path(spec_file).read_bytes())
    except FileNotFoundError:
        if Path(spec_file).parent.exists():
            sys.exit("outlast: a rank was started after its test had ended")
        sys.exit(
            f"outlast: a rank was started on {socket.gethostname()}, but all must run on pytest's machine"
        )
    number = next((os.environ[name] for name in MPI_RANKS if name in os.environ), "")
    if not number.isdecimal() or int(number) >= len(specs):
        sys.exit(
            f"outlast: the launcher has not set any of {', '.join(MPI_RANKS)} to a rank below {len(specs)}"
        )
    scratch, spec = Scratch(Path(spec_file).parent), specs[int(number)]
    exit_with_us = processes.exit_with_us()
    if not (pid := os.fork()):
        exit_with_us()
        os.environ.update(spec.environment)
        sys.exit(spawned.run_pytest(scratch, spec, None))

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher passes Ctrl-C on, which is for the worker

    def leave_if_abandoned(*_: object) -> None:
        """A launcher that has been killed ends no rank, and neither does a fork server that has."""
        if orphans.is_abandoned(scratch.folder):
            os._exit(1)

    signal.signal(signal.SIGALRM, leave_if_abandoned)
    signal.setitimer(signal.ITIMER_REAL, _LOOK_EVERY, _LOOK_EVERY)
    row = scratch.row(spec.slot)
    row[RANK_PID] = pid
    row[RANK_CODE] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    row[RANK_EXITED] = 1
    os.write(scratch.wakeup, b".")
    while scratch.folder.exists() and not all(scratch.row(each.slot)[RANK_EXITED] for each in specs):
        real.sleep(0.01)
    os._exit(0)
