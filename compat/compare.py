"""Judging a project's runs against the plain one."""

import re

from benchmarks import suites
from compat.results import Result, Run

LONG = 5.0  # plain seconds above which outlast is to be faster than xdist
_ADDRESS = r"(?<= at )0x[0-9a-f]+"


def count(run: Run, *outcomes: str) -> int:
    """The tests that have any of these outcomes; with none named, all."""
    found = [each for cases in run.outcomes.values() for each in cases]
    return sum(not outcomes or any(outcome in each for outcome in outcomes) for each in found)


def fault(run: Run) -> str | None:
    """Why the run shows nothing about the suite. Three such runs would agree, and prove nothing."""
    if run.code is None:
        return "timed out"
    if run.code not in (0, 1):
        return f"exit {run.code}"
    if run.stood_down:
        return "no worker announced"
    # JUnit gives no class to a module that could not be collected.
    if any(test.startswith("::") and "error" in cases for test, cases in run.outcomes.items()):
        return "collection error"
    if not count(run, "passed"):
        return "no test passed"
    return None


def fault_of_reference(plain: Run) -> str | None:
    """As `fault`, for the plain run, which must also have met the planted failure."""
    return fault(plain) or (None if count(plain, "failure") else "no test failed")


def differences(plain: Run, other: Run) -> list[str]:
    codes = [f"exit code: {plain.code} plainly, not {other.code}"] * (plain.code != other.code)
    return codes + suites.differences(plain.outcomes, other.outcomes)


def matches(result: Result) -> bool:
    return not (
        fault_of_reference(result.plain) or fault(result.outlast) or differences(result.plain, result.outlast)
    )


def ratio(result: Result) -> float | None:
    """outlast's time over xdist's, if both ran the whole suite in one sitting."""
    if not (result.in_turn and result.xdist):
        return None
    if any(fault(run) or count(run) < count(result.plain) for run in (result.xdist, result.outlast)):
        return None
    return result.outlast.seconds / result.xdist.seconds


def too_slow(result: Result) -> bool:
    return result.plain.seconds > LONG and (ratio(result) or 0) >= 1


def steady(outcomes: dict[str, list[str]], unsteady: str = "") -> dict[str, list[str]]:
    """Cases whose ids differ only in an address, or in what `unsteady` matches, share an id. Each still counts."""
    changing = re.compile(f"{_ADDRESS}|{unsteady}" if unsteady else _ADDRESS)
    merged: dict[str, list[str]] = {}
    for test, cases in outcomes.items():
        merged.setdefault(changing.sub("*", test), []).extend(cases)
    return {test: sorted(cases) for test, cases in merged.items()}
