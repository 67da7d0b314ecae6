"""The files through which the runner and `wrapper.sh` talk. Any call here may block on a slow file system."""

import contextlib
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from outlast._campaign.backends.interface import Command

WRAPPER = Path(__file__).with_name("wrapper.sh")

_MOMENT = rb"(\d+(?:\.\d+)?)\S*"  # a `date` without %N gives whole seconds
_RECORD = re.compile(
    rb"(\S+) (\S+) (\d{1,3}|timeout|no-workdir) %b %b +(\d{1,20}) end\n" % (_MOMENT, _MOMENT)
)


@dataclass(frozen=True, slots=True)
class Record:
    """What the wrapper saw of a command that ended without Slurm's help."""

    job_id: str
    outcome: str  # `timeout`, `no-workdir`, or the exit status as a shell reports it
    seconds: float


class Files:
    def __init__(self, command: Command) -> None:
        self._command = command
        self.token = command.token
        # With the token, as a ledger that was deleted and begun again gives out the same paths.
        self.base = command.log.absolute().with_suffix(f".{command.token}")
        self._orders = Path(f"{self.base}.sh")
        self._claim = Path(f"{self.base}.claim")
        self._result = Path(f"{self.base}.result")

    def write_orders(self) -> None:
        """Not part of the batch script, in which sbatch would obey directives and refuse carriage returns."""
        command = self._command
        settings = {
            "token": command.token,
            "log": str(command.log.absolute()),
            "workdir": command.workdir,
            "limit": f"{command.timeout:f}" if command.timeout else "",
        }
        # Where /bin/sh is dash, it would drop exported functions such as `module`.
        functions = {name: value for name, value in os.environ.items() if name.startswith("BASH_FUNC_")}
        variables = [f"{name}={value}" for name, value in {**functions, **command.env}.items()]
        lines = [f"_{name}={shlex.quote(value)}" for name, value in settings.items()]
        lines.append(f"set -- {shlex.join([*variables, *command.argv])}\n")
        partial = self._orders.with_suffix(".sh-partial")
        partial.touch(0o600)  # the environment may hold secrets
        partial.write_bytes(os.fsencode("\n".join(lines)))
        partial.replace(self._orders)

    def revoke(self) -> None:
        """From now on a job that starts runs nothing."""
        with contextlib.suppress(OSError):
            self._orders.unlink()

    def signs(self) -> tuple[bool, bool]:
        """Whether a job has started, and whether it has written a result."""
        try:
            # Opening the folder also makes NFS forget that a name was missing from it.
            with os.scandir(self.base.parent):
                return self._claim.exists(), self._result.exists()
        except OSError:
            return False, False

    def record(self) -> Record | None:
        """This attempt's record, once both it and the log are whole as seen from here."""
        self.signs()
        try:
            with self._result.open("rb") as result, self._command.log.open("rb") as log:
                fields = _RECORD.fullmatch(result.read(1000))
                size = os.fstat(log.fileno()).st_size
        except OSError:
            return None
        if not fields or fields[1] != self.token.encode() or size < int(fields[6]):
            return None
        seconds = max(0.0, float(fields[5]) - float(fields[4]))
        return Record(os.fsdecode(fields[2]), fields[3].decode(), seconds)
