"""`outlast compare`."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from outlast._analysis.intervals import RISK, Verdict
from outlast._campaign import tables
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.engine.source import Clone, ask_clones
from outlast._campaign.state import comparisons
from outlast._campaign.state.status import Status
from outlast._campaign.ui.console import Console, ignoring_write_errors
from outlast._system.errors import BadInput, Exit
from outlast._system.grouping import grouped_by
from outlast._system.quantities import some_of
from outlast._system.text import printable


@dataclass(frozen=True)
class Options:
    select: Sequence[str] = ()
    axis: str | None = None
    base: str | None = None
    old: str | None = None
    new: str | None = None
    metric: Sequence[str] = ()
    threshold: float | None = None
    as_json: bool = False
    markdown: bool = False
    fail_on_worse: bool = False


def compare(campaign: Campaign, options: Options, console: Console) -> int:
    given = [each is not None for each in (options.axis, options.base, options.old, options.new)]
    if given not in ([True, True, False, False], [False, False, True, True]):
        raise BadInput("say what to compare: --axis AXIS --base VALUE, or --from REV --to REV")
    if options.as_json and options.markdown:
        raise BadInput("give --json or --markdown, not both")
    cells = campaign.matching(options.select)
    commits = _commits(campaign, console, options.old or "", options.new or "") if given[-1] else []
    with campaign.read_ledger() as ledger:
        status = Status(campaign, ledger)
        if commits:
            title = f"{commits[1][:10]} against {commits[0][:10]}"
            pairs = comparisons.between_commits(status, cells, *commits)
        else:
            title = f"against {options.axis}={options.base}"
            pairs = comparisons.along_axis(status, cells, options.axis or "", options.base or "")
        table = comparisons.compare(status, pairs, options.metric, options.threshold)

    # `compare | head` must not lose the exit code.
    with ignoring_write_errors(sys.stdout) if options.fail_on_worse else contextlib.nullcontext():
        if options.as_json:
            ends = dict(zip(("from", "to"), commits or (None, None), strict=True))
            head = {"format": 1, "axis": options.axis, "base": options.base, **ends, "confidence": 1 - RISK}
            sys.stdout.buffer.write(msgspec.json.encode(head | msgspec.structs.asdict(table)) + b"\n")
        elif options.markdown:
            print(*tables.markdown(table, title), sep="\n")
        else:
            for line, style in tables.text(table):
                console.say_whole(line, style)
        sys.stdout.flush()
    for note in tables.notes(table):
        print(f"warning: {printable(note)}", file=sys.stderr)
    return _gate(table) if options.fail_on_worse else Exit.PASSED


def _gate(table: comparisons.Table) -> Exit:
    """The exit code of --fail-on-worse, which passes only what is known to be no worse. Says what else it needs."""
    if any(row.verdict is Verdict.WORSE for row in table.comparisons):
        return Exit.FAILED
    for row in table.comparisons:
        if row.moved and row.better is None:
            hint = 'so give it better = "higher" or "lower"'
            raise BadInput(f"--fail-on-worse: {row.metric} has moved, {hint}")
    problems = []
    for need, rows in grouped_by(table.comparisons, lambda row: row.undecided).items():
        if need:
            names = some_of([f"{row.metric} of {row.cell}" for row in rows])
            problems.append(f"cannot judge {names}: it needs {need}")
    if not (problems or table.missing or any(row.samples and row.base_samples for row in table.comparisons)):
        problems.append("cannot judge: no metric was measured on both sides")
    for problem in problems:
        print(f"outlast: --fail-on-worse {printable(problem)}", file=sys.stderr)
    return Exit.TRY_AGAIN if table.missing or problems else Exit.PASSED


def _commits(campaign: Campaign, console: Console, old: str, new: str) -> list[str]:
    if not campaign.spec.source:
        raise BadInput(f"--from: {campaign.file} has no [source], so there are no commits to compare")

    async def resolve(clones: dict[str, Clone]) -> list[str]:
        # As of the last fetch, so that `main` is what `run --at main` measured, though it has moved on since.
        return [await clones[""].known(each) or await clones[""].peek_at(each) for each in (old, new)]

    commits = ask_clones(campaign, console.warn, resolve)
    if commits[0] == commits[1]:
        raise BadInput(f"--from and --to are one commit, {commits[0][:10]}")
    return commits
