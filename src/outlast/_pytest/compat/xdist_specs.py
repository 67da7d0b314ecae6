"""xdist's `--tx`, where each specification stands for one worker, as machines with so many workers each."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

import pytest

from outlast._pytest.options import Machine

_HERE = Machine("remote", ())


def read_specs(specs: Sequence[str]) -> tuple[list[Machine], int | None]:
    """Read --tx. Returns its machines, or else no machines and the number of workers if all are on this one."""
    workers: Counter[Machine] = Counter()
    for spec in specs:
        shape = re.fullmatch(r"(?:([0-9]{1,9})\*)?(.*)", spec, re.DOTALL)
        assert shape
        try:
            workers[_machine(shape[2])] += int(shape[1] or 1)
        except ValueError as error:
            raise pytest.UsageError(f"--tx {spec} does not work with --outlast: {error}") from None
    if set(+workers) <= {_HERE}:
        return [], workers.total() or None
    return [machine._replace(jobs=jobs) for machine, jobs in (+workers).items()], None


def _machine(spec: str) -> Machine:
    keys = {key: value for key, _, value in (part.partition("=") for part in spec.split("//"))}
    environment = tuple((key[4:], keys.pop(key)) for key in sorted(keys) if key.startswith("env:"))
    known = ("popen", "ssh", "ssh_config", "python", "chdir", "id", "execmodel")
    if unknown := next((key for key in keys if key not in known), None):
        raise ValueError(f"it has nothing like {unknown}; try --outlast-remote")
    host = shlex.split(keys.get("ssh", ""))
    if bool(host) == ("popen" in keys):
        raise ValueError("it must have either popen or ssh=HOST")
    words = (*(["-F", keys["ssh_config"]] if host and keys.get("ssh_config") else ()), *host)
    return Machine(
        "ssh" if host else "remote", words, None, keys.get("python"), keys.get("chdir"), environment
    )
