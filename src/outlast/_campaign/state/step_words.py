"""One step in a metric as a line of `status`, of soak's output or of a notice."""

from outlast._campaign import words
from outlast._campaign.state.blame import Suspects
from outlast._campaign.state.history import moved_companions
from outlast._campaign.state.symptoms import Symptom


def describe_step(symptom: Symptom, suspects: Suspects) -> str:
    """A step in a metric, and what is known of its cause, in one line."""
    move = suspects.move or symptom.move
    assert move
    size, when = move.describe(symptom.cell.spec, move.ratio), words.minute(symptom.started)
    if suspects.bisected and len(suspects.commits) == 1:
        return f"{size} since {min(suspects.commits)[:10]}, by bisection"
    if suspects.bisected:
        return f"{size} since one of {len(suspects.commits):,} commits, by bisection"
    if suspects.cleared:
        return f"{size} since {when}, and a bisection has cleared the commits"
    if symptom.before != symptom.since:
        return f"{size} since {when}, cause unconfirmed"
    return f"{size} since {when}" + (", with no new commit" if symptom.since else "")


def announce_step(symptom: Symptom) -> str:
    """A step that has just been found, for a reader who has nothing else to go by."""
    said, (good, bad) = describe_step(symptom, Suspects()), symptom.ends
    if symptom.before == symptom.since:
        return said
    suspects = [f"a commit in {good[:10]}..{bad[:10]}"] if good != bad else []
    suspects += [name for name, _, _ in moved_companions(symptom.before or "", symptom.since)]
    return f"{said}. Suspects: {'; '.join([*suspects, 'the machine'])}."
