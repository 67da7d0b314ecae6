"""Sorting symptoms into incidents, by their suspects."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial

from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.state import steps
from outlast._campaign.state.blame import Blame, Suspects, trials_of
from outlast._campaign.state.commits import Commit, Commits
from outlast._campaign.state.history import followed, results
from outlast._campaign.state.incident import Incident
from outlast._campaign.state.loading import Loader
from outlast._campaign.state.symptoms import Symptom, failure_of, symptom_of
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, commit_of


def _charge(symptom: Symptom, suspects: Suspects) -> Hashable:
    """What a conviction covers. That a commit broke one cell does not show that it slowed another."""
    return suspects.commits, symptom.move is None, symptom.is_worse


def group(symptoms: Iterable[Symptom], blame: Blame) -> list[Incident]:
    """Incidents, with troubles first and then the newest. A failure that has no suspect is in none."""
    own = {each: blame.suspects(each) for each in symptoms}
    narrowed = _narrowed_by_their_like(own)
    convicted = {_charge(symptom, suspects) for symptom, suspects in narrowed.items() if suspects.bisected}
    found: dict[Hashable, Incident] = {}
    for symptom, suspects in narrowed.items():
        is_known = suspects.commits or suspects.companions
        if not is_known and symptom.move is None:
            continue
        is_confirmed = suspects.is_of_commits_alone and _charge(symptom, suspects) in convicted
        shared = suspects.companions, suspects.edited, is_confirmed, "" if is_known else _when(symptom)
        if (key := (suspects.commits, *shared)) not in found:
            found[key] = Incident(_in_order(symptom, suspects, blame.commits), *shared, own=own)
        found[key].symptoms.append(symptom)
    return sorted(found.values(), key=_urgency)


def _urgency(incident: Incident) -> tuple[bool, bool, bool, bool, int]:
    stands, first = any(it.stands for it in incident.symptoms), min(it.attempt for it in incident.symptoms)
    return not incident.is_trouble, not stands, not incident.failures, not incident.is_confirmed, -first


def _narrowed_by_their_like(own: Mapping[Symptom, Suspects]) -> dict[Symptom, Suspects]:
    """Takes like symptoms of one job for one trouble if they share suspects, and leaves them only those."""
    shared: dict[Hashable, list[set[str]]] = defaultdict(list)
    joined: dict[Symptom, set[str]] = {}
    for symptom in sorted(own, key=lambda each: len(own[each].commits)):
        if (commits := own[symptom].commits) and own[symptom].is_of_commits_alone:
            known = shared[symptom.kind]
            overlapping = [each for each in known if not each.isdisjoint(commits)]
            if not overlapping:
                known.append(joined.setdefault(symptom, set(commits)))
            elif len(overlapping) == 1:  # of two, neither is the likelier
                joined[symptom] = overlapping[0]
                joined[symptom] &= commits
    return {
        symptom: suspects._replace(commits=frozenset(joined.get(symptom, suspects.commits)))
        for symptom, suspects in own.items()
    }


def _in_order(symptom: Symptom, suspects: Suspects, commits: Commits) -> list[Commit]:
    good, bad = symptom.ends
    ordered = [each for each in commits.added(good, bad) if each.hash in suspects.commits] if good else []
    others = suspects.commits - {each.hash for each in ordered}
    return ordered + [commits[each] for each in sorted(others)]


def _when(symptom: Symptom) -> str:
    good, bad = symptom.ends
    if not good or not bad:
        return symptom.when
    return f"no new commit, at {bad[:10]}" if good == bad else f"after {good[:10]}, up to {bad[:10]}"


def standing(
    cells: Sequence[Cell], failing: Iterable[Cell], loader: Loader, fingerprints: Fingerprints
) -> list[Incident]:
    """The incidents behind the failures of those cells that may be `failing`, and the steps that soak has found."""
    ledger = loader.ledger
    symptoms = [symptom_of(*each) for each in steps.standing(cells, ledger, fingerprints)]
    streaks = {cell: found for cell in failing if (found := _failures_in_a_row(cell, ledger))}
    if not symptoms and not streaks:
        return []
    bisections = ledger.bisections()
    failed_at = {commit_of(each.revision) or "" for _, own in streaks.values() for each in own}
    commits = Commits(loader.campaign, {commit for row in bisections for commit in row.candidates.split()})
    dropped = commits.off_the_branch(failed_at)
    for cell, (before, failures) in streaks.items():
        # What a reset has taken off the branch is not to blame for a failure on it.
        kept = [each for each in failures if commit_of(each.revision) not in dropped]
        first = kept[-1] if failures[0] in kept else failures[-1]
        symptoms.append(failure_of(cell, before, first, fingerprints))
    return group(symptoms, Blame(commits, bisections, partial(trials_of, loader, fingerprints)))


def _failures_in_a_row(cell: Cell, ledger: Reader) -> tuple[Attempt | None, list[Attempt]] | None:
    """For a cell that is failing: its last pass, and the failures since, newest first."""
    failures: list[Attempt] = []
    before = None
    for attempt in results(cell, followed(ledger, cell)):
        if attempt.final:
            failures.append(attempt)
        elif attempt.repeat >= cell.spec.passes_wanted:
            before = attempt
            break
    return (before, failures) if failures else None
