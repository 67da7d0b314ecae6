"""A cell at one revision, on its way through its stages, and the commands for those."""

import os
import shlex
import sys
from collections import ChainMap, defaultdict
from collections.abc import Callable, Container, Iterator
from pathlib import Path

from msgspec import Struct

from outlast._campaign.backends.interface import Command
from outlast._campaign.config.campaign import Campaign, fill
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.config.folder import StateFolder
from outlast._campaign.config.needs import needed_by
from outlast._campaign.config.rules import is_posix_shell, is_shell, shell_words
from outlast._campaign.config.spec import Job, Rung, listed, variable_suffix
from outlast._campaign.logs import Cap
from outlast._campaign.state import cell_state
from outlast._ledger.campaign.rows import Attempt, CellState, Folder, Stage, commits_of

_NO_RUNG = Rung()
_LONGEST_VARIABLE = 128 * 1024 - 200  # Linux's limit, less the name


class Work(Struct, eq=False):
    """A cell that is being taken through its stages."""

    cell: Cell
    scope: Scope
    state: CellState
    blocker: "Work | None" = None  # the need whose failure kept it from starting
    rank: int = 0
    repeats: int | None = None  # instead of the job's
    retries_used: int = 0
    turn_passes: int | None = None  # in `soak`, where `state` also has an earlier turn's
    warmed: int = 0  # warm-ups made. No ledger has it: after a stop the machine is cold again
    rewinds: bool = False  # its next run is to find its folders as its build left them
    restarted: bool = False  # an attempt was made again because an input was written while it ran
    stuck_since: float | None = None  # when one of its jobs was first seen to wait for a node that is down

    @property
    def passes_wanted(self) -> int:
        return self.cell.spec.passes_wanted if self.repeats is None else self.repeats

    @property
    def passed(self) -> bool:
        if self.repeats is not None:
            return self.passes >= self.repeats
        return cell_state.is_whole(self.cell.spec, self.state, self.passes)

    @property
    def next_repeat(self) -> int:
        return 0 if self.warmed < self.cell.spec.warmup else self.passes + 1

    @property
    def passes(self) -> int:
        return self.state.passes if self.turn_passes is None else self.turn_passes

    @property
    def attempts_left(self) -> int:
        """How many more attempts it takes if all of them pass."""
        job = self.cell.spec
        builds = bool(job.build and job.run and self.state.folder != Folder.READY)
        return builds + job.warmup + max(self.passes_wanted - self.passes, 1)

    @property
    def outdated(self) -> bool:
        """Whether its inputs are no longer those in its fingerprint."""
        return self.cell.job in self.scope.fingerprints.inputs.changed

    def needed_fingerprints(self, jobs: Container[str]) -> set[str]:
        """The fingerprints of the cells of these jobs that it needs."""
        groups = (group for group in self.cell.needs if group.job in jobs)
        return {self.scope.fingerprint(cell) for group in groups for cell in group.cells}

    def begin_turn(self, *, keep_build: bool) -> None:
        """Have `soak` run it again. Its earlier passes stand until this turn's replace them."""
        self.turn_passes = 0
        cell_state.begin_turn(self.state, keep_folder=keep_build and bool(self.cell.spec.build))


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
    env = _variables(campaign, work, attempt)
    rung = job.ladder[attempt.rung - 1] if attempt.stage == Stage.RUN and job.ladder else _NO_RUNG
    if job.env or rung.env:
        known = ChainMap(env, os.environ)
        env = env | {name: fill(value.text, known) for name, value in (job.env | rung.env).items()}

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
    return Command(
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
    )


def cap_of(job: Job) -> Cap | None:
    if not job.max_log:
        return None
    metrics = [metric.pattern for metric in job.metrics.values() if metric.pattern is not None]
    return Cap(int(job.max_log), [*listed(job.expect), *listed(job.reject)], metrics)


def _spill(env: dict[str, str], attempt: Attempt, folder: StateFolder) -> Iterator[str]:
    """Move each list of folders that is too long for the environment to a file. Yields shell lines to read those."""
    for name in [name for name in env if name.startswith("OUTLAST_STAGE_")]:
        if len(content := os.fsencode(env[name])) > _LONGEST_VARIABLE:
            file = Path(f"{folder.output(attempt.id)}.{name}")
            if not file.exists():
                file.write_bytes(content)
            del env[name]
            yield f"{name}=$(cat {shlex.quote(str(file))})"


def _variables(campaign: Campaign, work: Work, attempt: Attempt) -> dict[str, str]:
    cell, folder = work.cell, campaign.folder
    env = cell.texts | {
        "OUTLAST_CELL": cell.id,
        "OUTLAST_STAGE": folder.stage(cell.job, work.state.fingerprint),
        "OUTLAST_OUTPUT": folder.output(attempt.id),
        "OUTLAST_TMP": folder.temporary(attempt.id),
        "OUTLAST_REPEAT": str(attempt.repeat),
        "OUTLAST_RUNG": str(attempt.rung),
        "OUTLAST_PYTHON": sys.executable,
    }
    stages = defaultdict(list)
    for need in needed_by(cell):
        if not need.is_lister:
            stages[need.job].append(folder.stage(need.job, work.scope.fingerprint(need)))
    for job, paths in stages.items():
        env[f"OUTLAST_STAGE_{variable_suffix(job)}"] = "\n".join(paths)
    for name, commit in commits_of(work.scope.revision).items():
        suffix = f"_{variable_suffix(name)}" if name else ""
        env[f"OUTLAST_COMMIT{suffix}"] = commit
        env[f"OUTLAST_CHECKOUT{suffix}"] = str(
            folder.in_tree(folder.tree(work.scope.revision, work.state.fingerprint), name)
        )
    return env
