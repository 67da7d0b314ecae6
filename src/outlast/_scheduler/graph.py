"""Dependencies between units: who is ready, and who falls with a failure."""

from outlast._scheduler.model import T, Unit, Verdict


def link(unit: Unit[T]) -> Verdict | None:
    """Make `unit` wait for what it comes after. Returns its verdict if one of those has already fallen."""
    for earlier in unit.after:
        if earlier.verdict is None:
            unit._unmet += 1
            if earlier._dependants is None:
                earlier._dependants = []
            earlier._dependants.append(unit)
        elif earlier.verdict is not Verdict.PASSED:
            return _inherited(earlier.verdict)
    return None


def settle(unit: Unit[T], verdict: Verdict) -> tuple[list[Unit[T]], list[Unit[T]]]:
    """Give `unit` its verdict. Returns the units settled by that, itself first, and those now ready."""
    unit.verdict = verdict
    settled, ready = [unit], []
    # Grows while it is walked: a chain of a million repeats is too deep for recursion.
    for earlier in settled:
        for dependant in earlier._dependants or ():
            if dependant.verdict is not None:
                continue
            if verdict is Verdict.PASSED:
                dependant._unmet -= 1
                if not dependant._unmet:
                    ready.append(dependant)
            else:
                dependant.verdict = _inherited(verdict)
                settled.append(dependant)
        earlier._dependants = None
    return settled, ready


def _inherited(verdict: Verdict) -> Verdict:
    return Verdict.DEFERRED if verdict is Verdict.DEFERRED else Verdict.BLOCKED
