"""The Markdown table."""

from compat import compare
from compat.projects import Project
from compat.results import Result, Run

_COLUMNS = (
    *("Project", "Kind", "Tests", "Fail plainly", "With xdist", "With outlast"),
    *("Plain", "xdist", "outlast", "Of xdist", "Notes"),
)
HEAD = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"


def row(project: Project, result: Result | None) -> str:
    name = f"{project.name} {project.version}{f' ({project.part})' if project.part else ''}"
    cells = [name, project.kind]
    if result is None:
        cells += ["**not run**"]
    elif fault := compare.fault_of_reference(result.plain):
        cells += [f"**no reference: {fault}**"]
    else:
        cells += [*_outcomes(result), *_times(result), _notes(project, result)]
    return f"| {' | '.join(cells + [''] * (len(_COLUMNS) - len(cells)))} |"


def _outcomes(result: Result) -> list[str]:
    plain, ours = result.plain, _verdict(result.plain, result.outlast)
    return [
        f"{compare.count(plain):,}",
        f"{compare.count(plain, 'failure', 'error'):,}",
        _verdict(plain, result.xdist) if result.xdist else "not run",
        ours if compare.matches(result) else f"**{ours}**",
    ]


def _verdict(plain: Run, other: Run) -> str:
    if fault := compare.fault(other):
        return f"cannot run it: {fault}"
    codes_differ = plain.code != other.code
    tests = len(compare.differences(plain, other)) - codes_differ
    found = [f"{tests:,} differ"] * bool(tests) + [f"exit {other.code}, not {plain.code}"] * codes_differ
    return ", ".join(found) or "same"


def _times(result: Result) -> list[str]:
    if not (result.in_turn and result.xdist):
        return [""] * 4
    runs = (result.plain, result.xdist, result.outlast)
    times = ["" if compare.fault(run) else f"{run.seconds:.1f} s" for run in runs]
    ratio = compare.ratio(result)
    return [*times, "" if ratio is None else f"{ratio:.2f}{', **missed**' * compare.too_slow(result)}"]


def _notes(project: Project, result: Result) -> str:
    notes = [f"{way.title()}." for way in ("preloaded", "spawned") if f", {way}" in result.outlast.not_forked]
    if limit := project.limit:
        for_xdist = f", and `{limit.xdist}` for xdist" if limit.xdist else ""
        notes.append(f"{limit.why}: `{limit.outlast}`{for_xdist}.")
    return " ".join(notes)
