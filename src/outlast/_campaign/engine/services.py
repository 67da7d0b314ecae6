"""A job's services. They become part of its `setup` and `teardown`, so every back end runs them alike."""

import dataclasses
import functools
import math
import shlex
from collections.abc import Callable
from pathlib import Path

from outlast._campaign import logs
from outlast._campaign.backends.interface import Command
from outlast._campaign.config.job import SERVICES, Job, variable_suffix
from outlast._campaign.parsers.matches import shorten
from outlast._system.quantities import format_duration

_TIME_TO_STOP = 10.0
_LAST_LINES = 3

# It notes the run's process, which is ended if a service dies. A run that lacks its services does not start.
_BEFORE_RUN = f"""\
_own=$OUTLAST_OUTPUT/{SERVICES}
. "$_own/variables" && echo $$ >"$_own/run" && [ ! -e "$_own/failure" ] && exec ${{_pin-}} "$@"
"""


def around(command: Command, job: Job, argv: Callable[[str | None], list[str]]) -> Command:
    """The command with its services. `argv` gives the arguments that run a script in the job's shell."""
    lines = [f"_own=$OUTLAST_OUTPUT/{SERVICES}", f"_run_cpus={job.cpus or 0}", "each_service() {"]
    functions = []
    for name, service in job.services.items():
        suffix, seconds = variable_suffix(name), service.patience
        words = [name, suffix, service.cpus or 0, math.ceil(100 * seconds), format_duration(seconds)]
        lines.append(f'    "$1" {shlex.join(map(str, words))}')
        functions.append(f'command_{suffix}() {{ exec "$@" {shlex.join(argv(service.command))}; }}')
        listens = f'listens "$OUTLAST_PORT_{suffix}"'
        ready = f'"$@" {shlex.join(argv(service.ready))}' if service.ready else listens
        functions.append(f"ready_{suffix}() {{ {ready}; }}")
    script = ["/bin/sh", "-c", "\n".join([*lines, "}", *functions, _script()]), "services"]
    return dataclasses.replace(
        command,
        setup=[*script, "start", *command.setup],
        argv=["/bin/sh", "-c", _BEFORE_RUN, "run", *command.argv],
        teardown=[*script, "stop", *command.teardown],
        setup_allowance=_TIME_TO_STOP + sum(service.patience for service in job.services.values()),
    )


def failure(output: str) -> str | None:
    """How a service failed, with the end of its log, if one did. `output` is the attempt's folder."""
    try:
        words, *lines = Path(output, SERVICES, "failure").read_bytes().decode(errors="replace").splitlines()
    except (OSError, ValueError):
        return None
    last = [shorten(line) for line in map(logs.as_shown, lines) if line.strip()][-_LAST_LINES:]
    return f"{words}: {' | '.join(last)}" if last else words


@functools.cache
def _script() -> str:
    return Path(__file__).with_suffix(".sh").read_text()
