"""The script that each attempt keeps beside its log. It does by hand what the attempt did."""

import os
import shlex
import string
from collections.abc import Iterator, Mapping

from outlast._campaign.backends.interface import Command
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.engine.command import own_variables, rung_of
from outlast._campaign.engine.work import Work
from outlast._ledger.campaign.rows import Attempt
from outlast._system.text import printable

SBATCH = "# sbatch options: "  # begins the line that has them, quoted for a shell

# By hand these are new folders, since the attempt's own result files may be judged again.
_FRESH = ("OUTLAST_OUTPUT", "OUTLAST_TMP")


def keep_script(campaign: Campaign, work: Work, attempt: Attempt, command: Command) -> None:
    text = "\n".join(_lines(campaign, work, attempt, command))
    with open(campaign.folder.script(attempt.id), "wb") as file:  # noqa: PTH123 (see StateFolder)
        file.write(os.fsencode(f"{text}\n"))


def _lines(campaign: Campaign, work: Work, attempt: Attempt, command: Command) -> Iterator[str]:
    job = work.cell.spec
    own = {name: text for name, text in own_variables(campaign, work, attempt).items() if name not in _FRESH}
    env = {**job.env, **rung_of(job, attempt).env}
    yield "#!/bin/sh"
    yield f"# {printable(attempt.cell)}: the {attempt.stage} of attempt {attempt.id}, on {printable(attempt.partition)}"
    if command.partition.scheduler == "slurm":
        wanted = [*command.sbatch_request, *command.options]
        yield SBATCH + shlex.join(option.replace("\n", " ") for option in wanted)
    yield 'export OUTLAST_OUTPUT="$(mktemp -d)" OUTLAST_TMP="$(mktemp -d)"'
    yield from (f"export {name}={shlex.quote(text)}" for name, text in own.items() if name in command.env)
    if env:  # in one command, so that none of them sees another
        yield "export " + " \\\n    ".join(f"{name}={_word(value.text, own)}" for name, value in env.items())
    yield 'mkdir -p "$OUTLAST_STAGE"'
    # A job's `workdir` may be below one of the new folders.
    workdir = shlex.quote(command.workdir)
    for name in reversed(_FRESH):  # the second path begins with the first
        if command.workdir.startswith(command.env[name]):
            workdir = f'"${name}"{shlex.quote(command.workdir.removeprefix(command.env[name]))}'
            break
    yield f"cd {workdir} || exit"
    yield ""
    if command.teardown:
        yield f"teardown() {{\n{shlex.join(command.teardown)} || exit\n}}"
        yield "trap teardown EXIT"
        yield "trap 'exit 130' INT TERM HUP"
    if command.setup:
        yield f"{shlex.join(command.setup)} &&"
    yield shlex.join(command.argv)


def _word(template: str, own: Mapping[str, str]) -> str:
    """A template as a word of the shell. Inherited variables stay names, since their values may be secrets."""
    parts, end = [], 0
    for found in string.Template.pattern.finditer(template):
        name = found["named"] or found["braced"]
        literal = template[end : found.start()] + (own.get(name, "") if name else "$")
        parts.append(shlex.quote(literal) if literal else "")
        if name and name not in own:
            parts.append(f'"${{{name}}}"')
        end = found.end()
    return "".join([*parts, shlex.quote(template[end:]) if template[end:] else ""])
