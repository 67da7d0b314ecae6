"""The command for one attempt: its scripts, its variables and its limits."""

import os
import re
import shlex
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from pathlib import Path

from outlast._campaign.backends.interface import Command
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.folder import StateFolder
from outlast._campaign.config.job import Job, Rung, is_posix_shell, is_shell, shell_words, variable_suffix
from outlast._campaign.config.needs import needed_by
from outlast._campaign.config.templates import fill
from outlast._campaign.config.values import listed
from outlast._campaign.engine import services
from outlast._campaign.engine.work import Work
from outlast._campaign.logs import Cap
from outlast._ledger.campaign.rows import Attempt, Stage, commits_of
from outlast._system.grouping import grouped_by

_NO_RUNG = Rung()
_LONGEST_VARIABLE = 128 * 1024 - 200  # Linux's limit, less the name
# Lmod exports `module` as a function of Bash, which other shells do not inherit.
_LMOD = """\
if [ -n "${LMOD_CMD-}" ] && ! command -v module >/dev/null; then
    module() { _lines=$("$LMOD_CMD" sh "$@") && eval "$_lines"; }
fi"""


def command_for(
    campaign: Campaign,
    work: Work,
    attempt: Attempt,
    *,
    check: bool = False,
    slot_is_wanted: Callable[[], bool] | None = None,
) -> Command:
    """The attempt's command, or the one that checks it."""
    cell, job, folder = work.cell, work.cell.spec, campaign.folder
    env = own_variables(campaign, work, attempt)
    rung = rung_of(job, attempt)
    if job.env or rung.env:
        known = ChainMap(env, os.environ)
        env = env | {name: fill(value.text, known) for name, value in {**job.env, **rung.env}.items()}

    log = folder.log(attempt.id)
    if check:
        env["OUTLAST_LOG"], log = log, folder.check_log(attempt.id)
        script, timeout, options = job.check, rung.timeout or job.timeout, []
    elif attempt.stage == Stage.RUN:
        script, timeout, options = job.run, rung.timeout or job.timeout, job.options
    elif attempt.stage == Stage.BUILD:
        script, timeout, options = job.build, job.build_timeout, job.build_options
    else:
        script, timeout, options = job.cleanup, job.build_timeout or job.timeout, []

    partition = campaign.partitions["local" if check else attempt.partition]
    known = ChainMap(env, os.environ)
    options = [] if check or campaign.is_local(attempt.partition) else [*partition.options, *options]
    shell, prepare = shell_words(job), [*listed(partition.prepare), *listed(job.prepare)]
    if prepare and (is_posix_shell(shell) or not is_shell(shell)):
        if any(re.search(r"\bmodule\b", line) for line in prepare):
            prepare.insert(0, _LMOD)
        # In braces, so that a line left open is an error, and cannot swallow the command.
        prepare = ["{ :", *prepare, "}"]
    lines = [*_spill(env, attempt, folder), *prepare]

    def argv(script: str | None) -> list[str]:
        if not script:
            return []
        # A stray backslash joins its line only to a blank one.
        if lines and not is_shell(shell):
            return ["/bin/sh", "-ec", "\n\n".join([*lines, 'exec "$@"']), "prepare", *shell, script]
        return [*shell, "\n\n".join([*lines, script])]

    is_run = attempt.stage == Stage.RUN and not check
    command = Command(
        token=attempt.token or str(attempt.id),
        argv=argv(script or ":"),
        setup=argv(job.setup) if is_run else [],
        teardown=argv(job.teardown) if is_run else [],
        env=env,
        workdir=str(campaign.home if job.workdir == "." else campaign.home / fill(job.workdir, known)),
        log=Path(log),
        timeout=float(timeout) if timeout else None,
        exclusive=job.exclusive and attempt.stage == cell.main_stage,
        options=[filled for option in options if (filled := fill(option, known))],
        max_pending=partition.max_pending or None,
        partition=partition,
        cap=None if is_run and job.check else cap_of(job),  # a check reads the whole log
        slot_is_wanted=slot_is_wanted,
        is_tied_to_node=is_run and job.each_node,
        cpus=_cpus(job) if attempt.stage == cell.main_stage and not check else {},
    )
    return services.around(command, job, argv) if is_run and job.services else command


def rung_of(job: Job, attempt: Attempt) -> Rung:
    return job.ladder[attempt.rung - 1] if attempt.stage == Stage.RUN and job.ladder else _NO_RUNG


def _cpus(job: Job) -> dict[str, int]:
    wanted = {"": job.cpus, **{variable_suffix(name): each.cpus for name, each in job.services.items()}}
    return {part: count for part, count in wanted.items() if count}


def cap_of(job: Job) -> Cap | None:
    if not job.max_log:
        return None
    last: list[str] = []
    every: list[str] = []
    for metric in job.metrics.values():
        if metric.pattern is not None:
            (every if metric.by or metric.pick or metric.bounded else last).append(metric.pattern)
    return Cap(int(job.max_log), [*listed(job.expect), *listed(job.reject)], last, every)


def _spill(env: dict[str, str], attempt: Attempt, folder: StateFolder) -> Iterator[str]:
    """Move each list of folders that is too long for the environment to a file. Yields shell lines to read those."""
    for name in [name for name in env if name.startswith("OUTLAST_STAGE_")]:
        if len(content := os.fsencode(env[name])) > _LONGEST_VARIABLE:
            file = Path(f"{folder.output(attempt.id)}.{name}")
            if not file.exists():
                file.write_bytes(content)
            del env[name]
            yield f"{name}=$(cat {shlex.quote(str(file))})"


def own_variables(campaign: Campaign, work: Work, attempt: Attempt) -> dict[str, str]:
    """The cell's axes, and the variables that outlast sets."""
    cell, folder = work.cell, campaign.folder
    env = cell.variables | {
        "OUTLAST_CELL": cell.id,
        "OUTLAST_STAGE": folder.stage(cell.job, work.state.fingerprint),
        "OUTLAST_OUTPUT": folder.output(attempt.id),
        "OUTLAST_TMP": folder.temporary(attempt.id),
        "OUTLAST_REPEAT": str(attempt.repeat),
        "OUTLAST_RUNG": str(attempt.rung),
        "OUTLAST_PYTHON": sys.executable,
    }
    staged = (need for need in needed_by(cell) if not need.is_lister and need not in work.skipped_needs)
    for job, needs in grouped_by(staged, lambda need: need.job).items():
        paths = (folder.stage(job, work.scope.fingerprint(need)) for need in needs)
        env[f"OUTLAST_STAGE_{variable_suffix(job)}"] = "\n".join(paths)
    for name, commit in commits_of(work.scope.revision).items():
        suffix = f"_{variable_suffix(name)}" if name else ""
        env[f"OUTLAST_COMMIT{suffix}"] = commit
        tree = folder.tree(work.scope.revision, work.state.fingerprint)
        env[f"OUTLAST_CHECKOUT{suffix}"] = str(folder.in_tree(tree, name))
    return env
