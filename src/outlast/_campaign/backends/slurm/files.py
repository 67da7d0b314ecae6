"""The files through which the runner and `wrapper.sh` talk. Any call here may block on a slow file system."""

import contextlib
import math
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from outlast._campaign.backends.interface import Command, Usage
from outlast._system.files import replace

WRAPPER = Path(__file__).with_name("wrapper.sh")

_MOMENT = rb"(\d{1,12}(?:\.\d+)?)\S*"  # a `date` without %N gives whole seconds
# The first release's wrapper, whose jobs may still be adopted, wrote only the first line.
_RECORD = re.compile(
    rb"(\S+) (\S+) (\d{1,3}|timeout|no-workdir|no-server) %b %b +(\d{1,20}) end\n(?:(failed .*)\nend\n)?"
    % (_MOMENT, _MOMENT),
    re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class Record:
    """What the wrapper saw of a command that ended without Slurm's help."""

    job_id: str
    outcome: str  # `timeout`, `no-workdir`, `no-server`, or the exit status as a shell reports it
    seconds: float
    part: str = ""  # `setup` or `teardown`, if the outcome is not the run's own
    usage: Usage | None = field(default=None, compare=False)
    oom: bool = False  # it got SIGKILL while the node's kernel counted a victim of its OOM killer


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
        """Writes the commands for the wrapper. In the batch script itself, sbatch would obey directives in them."""
        command = self._command
        parts = {"setup": command.setup, "run": command.argv, "teardown": command.teardown}
        settings = {
            "parts": " ".join(part for part, argv in parts.items() if argv),
            "setup_log": str(command.setup_log.absolute()) if command.setup or command.teardown else "",
            "token": command.token,
            "log": str(command.log.absolute()),
            "workdir": command.workdir,
            "run_timer": _timer(command.timeout),
            "aside_timer": _timer(command.timeout and command.timeout + command.setup_allowance),
        }
        # Where /bin/sh is dash, it would drop exported functions such as `module`.
        functions = {name: value for name, value in os.environ.items() if name.startswith("BASH_FUNC_")}
        variables = [f"{name}={value}" for name, value in {**functions, **command.env}.items()]
        lines = [f"_{name}={shlex.quote(value)}" for name, value in settings.items()]
        lines += [f"set -- {shlex.join(variables)}", "case ${_part-} in"]
        lines += [f'{part}) set -- "$@" {shlex.join(argv)} ;;' for part, argv in parts.items() if argv]
        lines.append("esac\n")
        replace(self._orders, [os.fsencode("\n".join(lines))], 0o600)  # the environment may hold secrets

    def revoke(self) -> None:
        """Removes the commands, so that a job which starts from now on runs nothing."""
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
                fields = _RECORD.fullmatch(result.read(4000))
                size = os.fstat(log.fileno()).st_size
        except OSError:
            return None
        if not fields or fields[1] != self.token.encode() or size < int(fields[6]):
            return None
        seconds = max(0.0, float(fields[5]) - float(fields[4]))
        lines = (fields[7] or b"").decode(errors="replace").splitlines()
        said = {name: " ".join(value.split()) for name, _, value in (line.partition(" ") for line in lines)}
        part = said.get("failed", "").replace("run", "")
        usage = _usage(said) if said else None
        return Record(os.fsdecode(fields[2]), fields[3].decode(), seconds, part, usage, bool(said.get("oom")))


def _timer(timeout: float | None) -> str:
    """Splits a timeout into steps of sleep, and returns their number and length.

    A suspension counts for one at most: a twentieth, or ten seconds.
    """
    if not timeout:
        return ""
    steps = min(math.ceil(timeout / min(max(timeout / 20, 0.1), 10)), 10**9)
    return f"{steps} {timeout / steps:f}"


def _usage(said: dict[str, str]) -> Usage:
    # The children's user and system times, before the run and after it. bash follows the locale's decimal mark.
    found = re.findall(r"(\d{1,9})m(\d{1,9})[.,](\d+)s", said.get("times", ""))
    times = [60 * int(minutes) + float(f"{whole}.{part}") for minutes, whole, part in found]
    load, peak = said.get("load", ""), said.get("peak", "")
    return Usage(
        host=said.get("host", ""),
        cpu=said.get("cpu", ""),
        governor=said.get("governor", ""),
        kernel=said.get("kernel", ""),
        load=float(load) if re.fullmatch(r"\d{1,9}\.\d+", load) else None,
        cpu_seconds=sum(times[2:]) - sum(times[:2]) if len(times) == 4 else None,
        peak_bytes=1024 * int(peak) if re.fullmatch(r"\d{1,15}", peak) else None,
    )
