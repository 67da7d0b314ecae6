"""A cell's results by commit."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.state import bounds
from outlast._campaign.state.cell_state import usual_rung
from outlast._campaign.state.loading import Loader
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Fault, Stage, commit_of, commits_of


class Streak(NamedTuple):
    """A cell's consecutive results at one revision."""

    revision: str
    last: Attempt
    passes: int
    failures: int


def results(cell: Cell, attempts: Iterable[Attempt]) -> Iterator[Attempt]:
    """The attempts that passed or failed the cell, bisections aside."""
    for attempt in attempts:
        passed = attempt.outcome == "passed" and attempt.stage == cell.main_stage and attempt.repeat > 0
        if attempt.counts and (passed or attempt.final):
            yield attempt


def streaks(cell: Cell, newest_first: Iterable[Attempt]) -> Iterator[Streak]:
    for revision, group in groupby(_untangled(results(cell, newest_first)), key=lambda each: each.revision):
        last = next(group)
        failed = Counter(attempt.final for attempt in chain([last], group))
        yield Streak(revision, last, failed[False], failed[True])


def _untangled(attempts: Iterable[Attempt]) -> Iterator[Attempt]:
    """The attempts with each sweep's sorted by revision, since `run --at` takes turns between commits."""
    for _, sweep in groupby(attempts, key=lambda attempt: (attempt.sweep, attempt.round)):
        yield from sorted(sweep, key=lambda attempt: attempt.revision)


def followed(ledger: Reader, cell: Cell) -> Iterator[Attempt]:
    """The cell's attempts as the branch moved on, newest first. Those of `run --at` and bisections are left out."""
    apart = ledger.sweeps_of("at")
    return (each for each in ledger.latest_attempts(cell.id) if each.counts and each.sweep not in apart)


def moved_companions(before: str, after: str) -> list[tuple[str, str, str]]:
    """Each companion whose commit differs between two revisions, with its old commit and its new one."""
    old, new = commits_of(before), commits_of(after)
    return [(name, old[name], new[name]) for name in new if name and name in old and old[name] != new[name]]


def on_usual_rung(runs: Sequence[Attempt]) -> list[Attempt]:
    rung = usual_rung([run.rung for run in runs])
    return [run for run in runs if run.rung == rung]


def by_metric(runs: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    """Each metric's samples, from each run's values."""
    samples: dict[str, list[float]] = {}
    for values in runs:
        for name, value in values.items():
            samples.setdefault(name, []).append(value)
    return samples


def is_conclusive(attempt: Attempt, stage: Stage) -> bool:
    """Whether the attempt says if a commit is good, to a search that judges this stage. A lost one does not."""
    return attempt.outcome != "lost" and attempt.stage == stage


def is_broken_build(attempt: Attempt) -> bool:
    return attempt.has_failed and attempt.stage == Stage.BUILD


def fails_only_in_its_build(cell: Cell, ledger: Reader, revision: str) -> bool:
    """Whether the cell's build has failed at this revision, and its run has not."""
    own = (each for each in results(cell, followed(ledger, cell)) if each.revision == revision)
    return {each.stage for each in own if each.has_failed} == {Stage.BUILD}


def last_regression(
    cell: Cell, loader: Loader, fingerprints: Fingerprints, *, lasting: bool = False
) -> tuple[str, str] | None:
    """The last revision at which the cell only passed, and the next at which it failed, by today's bounds.

    If it must be `lasting`, there is none once the cell has recovered. A failed build counts only if the cell has
    not got past its build since it last passed.
    """
    if ends := _since_it_last_built(cell, loader.ledger):
        return ends
    attempts = (
        loader.readings.today(cell, each) if fingerprints.is_current(cell, each) else each
        for each in followed(loader.ledger, cell)
        if is_conclusive(each, cell.main_stage)
    )
    decisive = (each for each in attempts if each.final or each.fault or any(results(cell, [each])))
    bad = None
    for revision, group in groupby(decisive, key=lambda attempt: attempt.revision):
        if is_bad(cell, list(group)):
            bad = revision
        elif bad and revision:
            return revision, bad
        elif lasting:
            break
    return None


def _since_it_last_built(cell: Cell, ledger: Reader) -> tuple[str, str] | None:
    """For a cell with a run that has only failed to build since it passed: that pass's revision, and the next one."""
    if not (cell.spec.build and cell.spec.run):
        return None
    bad = None
    for attempt in results(cell, followed(ledger, cell)):
        if is_broken_build(attempt):
            bad = attempt.revision
        elif attempt.outcome != "lost" and attempt.revision != bad:
            return (attempt.revision, bad) if bad and attempt.revision and not attempt.final else None
    return None


def passes_before(cell: Cell, ledger: Reader, commit: str) -> list[str]:
    """Commits at which the cell passed before it did at this one, each twice as far back as the last."""
    passed = (commit_of(each.revision) for each in results(cell, followed(ledger, cell)) if not each.final)
    commits = list(dict.fromkeys(filter(None, passed)))
    older = commits[commits.index(commit) + 1 :] if commit in commits else []
    return list(dict.fromkeys([*(older[2**n - 1] for n in range(len(older).bit_length())), *older[-1:]]))


def is_bad(cell: Cell, attempts: list[Attempt]) -> bool:
    """Whether these attempts show their commit to be bad. As in a bisection, an outlier is not enough."""
    if any(each.final and each.fault != Fault.BOUNDS for each in attempts):
        return True
    outside = Counter(name for each in attempts for name in bounds.breaches(cell.spec, each.values))
    return 2 * max(outside.values(), default=0) > len(attempts)
