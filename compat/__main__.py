"""Runs the named projects, or all, and prints the table. Exits 1 unless outlast matches plain pytest in each."""

import argparse
import subprocess
import sys

import compat
from compat import compare, install, projects, results, table
from compat.home import Home
from compat.projects import SIDES, Project
from compat.results import Result
from compat.run import run_suite

_SHOWN = 10  # differences for each side


def main() -> int:
    catalogue = projects.load()
    known = {project.name: project for project in catalogue.projects}
    parser = argparse.ArgumentParser(prog="python -m compat", description=compat.__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(known)}")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--install", action="store_true", help="only install")
    modes.add_argument(
        "--outlast-only", action="store_true", help="compare with the kept runs; gives no times"
    )
    modes.add_argument("--table", action="store_true", help="run nothing, and print the kept results")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no such project: {', '.join(sorted(unknown))}")
    chosen = [known[name] for name in options.names or known]

    if options.install:
        return int(sum(not _prepare(project, catalogue.released_before) for project in chosen) > 0)
    print(table.HEAD, flush=True)
    failed = False
    for project in chosen:
        result = None
        if options.table:
            result = _recall(project)
        elif _prepare(project, catalogue.released_before):
            result = _measure(project, options.outlast_only)
        print(table.row(project, result), flush=True)
        if result:
            _explain(project, result)
        failed |= not (result and compare.matches(result))
    return int(failed)


def _prepare(project: Project, released_before: str) -> bool:
    try:
        install.prepare(project, released_before)
    except subprocess.CalledProcessError as error:
        _tell(project, f"cannot be installed: {error}")
        return False
    return True


def _recall(project: Project) -> Result | None:
    if not (kept := results.load(project)):
        return None
    if kept.outlast != results.outlast_digest(project):
        _tell(project, "outlast's code or flags have changed since this result")
    return kept.result


def _measure(project: Project, outlast_only: bool) -> Result:
    kept = results.load(project) if outlast_only else None
    if kept:
        plain, xdist = kept.result.plain, kept.result.xdist
    else:
        plain = run_suite(project, "plain")
        xdist = None if outlast_only else run_suite(project, "xdist")
    result = Result(plain, xdist, run_suite(project, "outlast"), in_turn=not outlast_only)
    results.save(project, result)
    return result


def _explain(project: Project, result: Result) -> None:
    if result.outlast.not_forked:
        _tell(project, result.outlast.not_forked)
    if fault := compare.fault_of_reference(result.plain):
        _tell(project, f"plain: {fault}; see {Home(project).log('plain')}")
        return
    for side, run in zip(SIDES[1:], (result.xdist, result.outlast), strict=True):
        if run and (found := compare.differences(result.plain, run)):
            _tell(project, "\n    ".join([f"{side} differs; see {Home(project).log(side)}", *found[:_SHOWN]]))


def _tell(project: Project, text: str) -> None:
    """To stderr, so that stdout is the table alone."""
    print(f"{project.name}: {text}", file=sys.stderr, flush=True)


sys.exit(main())
