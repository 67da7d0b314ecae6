"""Two locks that die with their holders: one for the right to write, one that says commands may be alive.

They are apart so that asking whether a sweep is alive can never turn a starting sweep away. Both are plain
`flock`s, since the second is inherited by supervisors, which a lock library takes care to prevent.
"""

import fcntl
import os
import time
from pathlib import Path

WRITER = "writer.lock"
_COMMANDS = "commands.lock"


def become_writer(folder: Path) -> int | None:
    """Take the writer's lock. Returns the descriptor that holds it, or None if another process has it."""
    return _acquire(folder / WRITER, 0)


def hold_commands(folder: Path, patience: float) -> int:
    """Wait for a dead runner's supervisors to end its commands, then hold the lock for this runner's."""
    while (descriptor := _acquire(folder / _COMMANDS, patience)) is None:
        (folder / _COMMANDS).unlink()  # whatever still holds it is stuck in the kernel
    return descriptor


def commands_alive(folder: Path) -> bool:
    try:
        with (folder / _COMMANDS).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _acquire(path: Path, patience: float) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    give_up = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        except BlockingIOError:
            if time.monotonic() >= give_up:
                os.close(descriptor)
                return None
            time.sleep(0.02)
