"""`outlast script`: shell lines that run a cell's last attempt again, with the builds that it lacks."""

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from outlast._campaign.commands.show import last_attempt
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.needs import needed_by
from outlast._campaign.engine.scripts import SBATCH
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Stage, commits_of
from outlast._system.errors import BadInput
from outlast._system.text import printable


def show_script(campaign: Campaign, name: str) -> None:
    cell = campaign.one(name)
    with campaign.read_ledger() as ledger:
        last = last_attempt(ledger, cell.id)
        lines = ["set -e", *_Replay(campaign, ledger).lines(cell, last)]
    sys.stdout.buffer.write(os.fsencode("".join(f"{line}\n" for line in lines)))


class _Replay:
    def __init__(self, campaign: Campaign, ledger: Reader) -> None:
        self._campaign, self._folder, self._ledger = campaign, campaign.folder, ledger
        self._made: dict[Cell, Attempt | None] = {}  # the last pass of each need that has been seen to

    def lines(self, cell: Cell, attempt: Attempt) -> Iterator[str]:
        """The lines for this attempt, after those that bring back the folders which it uses."""
        needs = [need for need in needed_by(cell) if not need.is_lister]
        for need in needs:
            if need not in self._made:
                made = self._made[need] = self._last_pass(need, need.main_stage, attempt)
                if made and not self._has_folders(need, made):
                    yield from self.lines(need, made)
        if not self._has_folders(cell, attempt):
            yield from self._checkouts(attempt, [self._made[need] for need in needs])
            if attempt.stage == Stage.RUN and (build := self._last_pass(cell, Stage.BUILD, attempt)):
                yield from self._run(build)
        yield from self._run(attempt)

    def _last_pass(self, cell: Cell, stage: Stage, before: Attempt) -> Attempt | None:
        earlier = (it for it in self._ledger.latest_attempts(cell.id) if it.id < before.id and it.counts)
        wanted = (stage, "passed", before.revision)
        return next((each for each in earlier if (each.stage, each.outcome, each.revision) == wanted), None)

    def _has_folders(self, cell: Cell, attempt: Attempt) -> bool:
        has_tree = not attempt.revision or self._folder.tree(attempt.revision, attempt.fingerprint).is_dir()
        return has_tree and Path(self._folder.stage(cell.job, attempt.fingerprint)).is_dir()

    def _checkouts(self, attempt: Attempt, needs: list[Attempt | None]) -> Iterator[str]:
        """Lines that give the attempt its own checkouts again: those of its one need, or else clean ones."""
        folder = self._folder
        for name, commit in commits_of(attempt.revision).items():
            own = folder.in_tree(folder.tree(attempt.revision, attempt.fingerprint), name)
            base = folder.checkout(name, commit)
            if len(needs) == 1 and needs[0]:
                base = folder.in_tree(folder.tree(attempt.revision, needs[0].fingerprint), name)
            elif not base.is_dir():
                raise BadInput(f"the checkout of {commit[:10]} has gone; `outlast run --at` makes it again")
            yield f"mkdir -p {shlex.quote(str(own))} && cp -a {shlex.quote(f'{base}/.')} {shlex.quote(str(own))}"

    def _run(self, attempt: Attempt) -> Iterator[str]:
        path = self._folder.script(attempt.id)
        try:
            head = os.fsdecode(Path(path).read_bytes()).split("\n", 3)[:3]
        except FileNotFoundError:
            gone = "it was pruned, or an earlier release ran it"
            why = attempt.reason if attempt.outcome == "skipped" else gone
            raise BadInput(f"the last {attempt.stage} of {attempt.cell} has no script: {why}") from None
        result = f"{attempt.outcome}: {attempt.reason}" if attempt.reason else attempt.outcome
        yield f"# {printable(f'{attempt.cell}, {attempt.stage}: {result}')}"
        partition = self._campaign.partitions.get(attempt.partition)
        if head[-1].startswith(SBATCH):
            output = shlex.quote(f"outlast-{attempt.id}.out")
            words = ["sbatch --wait", head[-1].removeprefix(SBATCH), f"--output={output}", shlex.quote(path)]
            yield f"{' '.join(filter(None, words))} || {{ cat {output}; exit 1; }}"
            yield f"cat {output}"
        elif partition and partition.hosts:
            machine = self._ledger.machines().get(attempt.machine or 0)
            hosts = list(partition.host_slots)
            host = next((each for each in hosts if machine and each.endswith(machine.host)), hosts[0])
            if machine:
                yield f"# It ran on {printable(machine.host)}."
            # The shell reads the whole script first, so that no command in it takes the rest as its input.
            remote = shlex.quote('sh -c "$(cat)"')
            yield f"ssh {shlex.join(shlex.split(host))} {remote} < {shlex.quote(path)}"
        else:
            yield f"sh {shlex.quote(path)} < /dev/null"
