"""`outlast status` and `outlast logs`."""

import contextlib
import itertools
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.state import incidents
from outlast._campaign.state.cell_state import State
from outlast._campaign.state.history import Streak, moved_companions, streaks
from outlast._campaign.state.status import CellStatus, Status, cell_json, count_states, has_spread
from outlast._campaign.ui.console import MOST_METRICS, Console
from outlast._campaign.words import SPREAD, measure, on_rung, short_hashes, tally_tests
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Stage, TestCase, commit_of
from outlast._system.errors import BadInput
from outlast._system.grouping import grouped_by
from outlast._system.quantities import some_of
from outlast._system.text import printable

_MOST_TESTS = 20
_MOST_NAMED = 3
_RECENT_COMMITS = 5
_RECENT_ATTEMPTS = 200


def show_status(campaign: Campaign, globs: Sequence[str], console: Console, *, as_json: bool) -> None:
    chosen = campaign.matching(globs)
    with campaign.read_ledger() as ledger:
        status = Status(campaign, ledger)
        cells = [status.cells[cell.index] for cell in chosen]
        cells = [each for each in cells if each.is_shown]
        if as_json:
            _write_json(status, cells)
            return
        if names := ", ".join(f"${name}" for name in sorted(status.fingerprints.other_variables)):
            console.warn(f"these results are from other values of {names}; a run here would do them again")
        with_history = bool(campaign.spec.source or ledger.place())
        with_tests = any(each.cell.spec.results and not each.cell.lister for each in cells)
        if with_history or with_tests or not console.table(cells):
            for each in cells:
                print(_line(each))
                sys.stdout.writelines(f"{'':10}{line}\n" for line in _tests(status.tests(each)))
                if with_history:
                    sys.stdout.writelines(f"{'':10}{line}\n" for line in _history(status, each))
            if has_spread(cells):
                console.say(SPREAD)
        console.slow_nodes(cells)
        for line in _causes(status, cells):
            console.say(line)
        console.say(", ".join(f"{count} {state}" for state, count in count_states(cells).items() if count))


def _causes(status: Status, cells: Sequence[CellStatus]) -> Iterator[str]:
    """What each commit has done, and then the bisections that this does not tell of."""
    if not status.campaign.spec.source:
        return
    failing = [it.cell for it in cells if it.state is not State.SKIPPED and (it.stored.reason or it.running)]
    found = incidents.standing([each.cell for each in cells], failing, status.loader, status.fingerprints)
    for incident in found:
        yield str(incident)
        names = list(dict.fromkeys(each.cell.id for each in incident.symptoms))
        yield f"{'':10}{some_of(names, _MOST_NAMED)}  {incident.evidence}".rstrip()
        if incident.suspects:
            yield f"{'':10}Suspects: {'; '.join(incident.suspects)}."
    told = {(each.cell.id, it.culprit.hash) for it in found if it.culprit for each in it.bisected}
    for row in {each.cell: each for each in status.ledger.bisections()}.values():
        if (row.cell, row.candidates) not in told:
            yield f"bisection of {row.cell}: {short_hashes(row.message or 'unfinished')}"


def _write_json(status: Status, cells: Sequence[CellStatus]) -> None:
    attempts = grouped_by(status.attempts(), lambda attempt: attempt.cell)
    machines = status.ledger.machines()
    encode, write = msgspec.json.Encoder().encode, sys.stdout.buffer.write
    write(b'{"format":1,"counts":%s,"cells":[' % encode(count_states(cells)))
    for index, each in enumerate(cells):
        write(b",\n" if index else b"\n")
        shown = cell_json(each, attempts.pop(each.cell.id, ()), status.campaign, machines)
        shown["tests"] = list(map(msgspec.structs.asdict, status.tests(each)))
        write(encode(shown))
    write(b"\n]}\n")


def _line(status: CellStatus) -> str:
    metrics = status.metrics.items()
    measures = [f"{name} {measure(it.median, it.unit, it.cv, len(it.samples))}" for name, it in metrics]
    if len(measures) > MOST_METRICS:
        measures = [f"\n{'':10}{printable(each)}" for each in measures]
        return "".join([printable(f"{status.state:8}  {status.cell.id}  {status.note}").rstrip(), *measures])
    return printable("  ".join(filter(None, [f"{status.state:8}", status.cell.id, *measures, status.note])))


def _tests(cases: Sequence[TestCase]) -> Iterator[str]:
    """Lines about a run's tests. A single test gets none, since the cell's reason has said it all."""
    if len(cases) > 1:
        yield tally_tests(cases)
        failed = [case for case in cases if case.outcome == "failed"]
        for case in failed[:_MOST_TESTS]:
            yield printable(f"failed  {case.title}  {' '.join(case.message.split()):.200}").rstrip()
        if len(failed) > _MOST_TESTS:
            yield f"and {len(failed) - _MOST_TESTS:,} more, which --json lists"


def _history(status: Status, shown: CellStatus) -> Iterator[str]:
    recent = itertools.islice(status.latest_attempts(shown.cell), _RECENT_ATTEMPTS)
    pairs = itertools.pairwise(itertools.chain(streaks(shown.cell, recent), [None]))
    for streak, earlier in itertools.islice(pairs, _RECENT_COMMITS):
        assert streak
        commit = commit_of(streak.revision) or "lately"
        moved = moved_companions(earlier.revision if earlier else "", streak.revision)
        news = "".join(f", with {name} now at {new[:10]}" for name, _, new in moved)
        tests = f": {printable(streak.last.reason)}" if shown.cell.spec.results and streak.last.reason else ""
        yield f"{commit:10.10}  {_describe(streak, len(shown.cell.spec.ladder))}{news}{tests}"


def _describe(streak: Streak, rungs: int) -> str:
    last = streak.last
    text = on_rung(last.outcome, last.rung, rungs) if last.stage == Stage.RUN else f"build {last.outcome}"
    if streak.passes + streak.failures > 1:
        text += f" ({streak.passes} passed, {streak.failures} failed)"
    return text


def last_attempt(ledger: Reader, cell: str) -> Attempt:
    """The last build or run of the cell with this id. Raises `BadInput` if there has been none."""
    attempt = next((each for each in ledger.latest_attempts(cell) if each.counts), None)
    if attempt is None:
        raise BadInput(f"{cell} has not been built or run yet")
    return attempt


def show_log(campaign: Campaign, name: str) -> None:
    cell = campaign.one(name)
    with campaign.read_ledger() as ledger:
        attempt = last_attempt(ledger, cell.id)
    try:
        with Path(campaign.folder.log(attempt.id)).open("rb") as log:
            shutil.copyfileobj(log, sys.stdout.buffer)
        if attempt.final and attempt.fault is None:
            _show_aside(campaign.folder.setup_log(attempt.id), "its setup and teardown said")
            _show_aside(campaign.folder.check_log(attempt.id), "its check failed, and said")
    except FileNotFoundError:
        cause = "it never started, or was pruned"
        raise BadInput(f"the last {attempt.stage} of {cell.id} has no log: {cause}") from None


def _show_aside(path: str, heading: str) -> None:
    with contextlib.suppress(FileNotFoundError), Path(path).open("rb") as log:
        sys.stdout.flush()
        print(f"outlast: {heading}:", file=sys.stderr, flush=True)
        shutil.copyfileobj(log, sys.stderr.buffer)
        sys.stderr.flush()
