"""Lists a CMake project's tests as cells, and runs one cell, as `ctest -j` would have run its tests.

Tests that fixtures or DEPENDS tie together are one cell, and one call of ctest, which knows their order. Separate calls
know nothing of each other, so RESOURCE_LOCK, RUN_SERIAL and PROCESSORS are kept with locks on files.
"""

import argparse
import fcntl
import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

_FIXTURE_ROLES = ("FIXTURES_SETUP", "FIXTURES_CLEANUP")
_AND = " + "
_MOST_NAMED = 3  # tests in the name of a cell


class Test(NamedTuple):
    number: int
    name: str
    properties: dict[str, Any]


def read_tests(build: Path) -> list[Test]:
    listing = subprocess.run(["ctest", "--show-only=json-v1"], cwd=build, stdout=subprocess.PIPE, check=True)
    return [
        Test(number, test["name"], {each["name"]: each["value"] for each in test.get("properties", [])})
        for number, test in enumerate(json.loads(listing.stdout)["tests"], 1)
    ]


def cells(tests: list[Test]) -> dict[str, list[Test]]:
    """The tests of each cell, by the cell's name. A disabled test is in none."""
    tests = [test for test in tests if not test.properties.get("DISABLED")]
    names = {test.name for test in tests}
    provided = {
        fixture for test in tests for role in _FIXTURE_ROLES for fixture in test.properties.get(role, [])
    }
    # A union-find over the names of tests and of fixtures.
    parents: dict[tuple[str, str], tuple[str, str]] = {}

    def root(node: tuple[str, str]) -> tuple[str, str]:
        while (parent := parents.get(node, node)) != node:
            parents[node] = parents.get(parent, parent)
            node = parents[node]
        return node

    for test in tests:
        fixtures = [
            each for role in (*_FIXTURE_ROLES, "FIXTURES_REQUIRED") for each in test.properties.get(role, [])
        ]
        ties = [("fixture", each) for each in fixtures if each in provided]
        ties += [("test", each) for each in test.properties.get("DEPENDS", []) if each in names]
        for tie in ties:
            parents[root(tie)] = root(("test", test.name))
    groups: dict[tuple[str, str], list[Test]] = {}
    for test in tests:
        groups.setdefault(root(("test", test.name)), []).append(test)
    found: dict[str, list[Test]] = {}
    for group in groups.values():
        found.setdefault(_name(group), []).extend(group)
    return found


def _name(group: list[Test]) -> str:
    proper = [test for test in group if test.properties.keys().isdisjoint(_FIXTURE_ROLES)]
    names = list(dict.fromkeys(" ".join(test.name.splitlines()) for test in proper or group))
    return _AND.join(names if len(names) <= _MOST_NAMED else [names[0], f"{len(names) - 1} more"])


def run(build: Path, cell: str, jobs: int, options: list[str]) -> int:
    found = cells(read_tests(build))
    # At another commit, as in a bisection, the cell's first test may have other companions.
    first = cell.partition(_AND)[0]
    group = found.get(cell) or next(
        (each for each in found.values() if any(test.name == first for test in each)), None
    )
    if not group:
        sys.exit(f"ctest has no test {cell}")
    widest = max(
        jobs if test.properties.get("RUN_SERIAL") else test.properties.get("PROCESSORS", 1) for test in group
    )
    width = min(max(widest, len(group)), jobs)
    locks = build / "outlast-locks"
    locks.mkdir(exist_ok=True)
    # Always in this order, so that no two cells wait for each other.
    resources = sorted({each for test in group for each in test.properties.get("RESOURCE_LOCK", [])})
    held = [_lock(locks / hashlib.sha256(each.encode()).hexdigest()) for each in resources]
    held += _processors(locks, width, jobs)
    numbers = ",".join(str(test.number) for test in group)
    command = [
        "ctest",
        "--tests-information",
        f"0,0,0,{numbers}",
        "--parallel",
        str(width),
        "--no-tests=error",
    ]
    return int(subprocess.run([*command, *options], cwd=build, check=False).returncode != 0)


def _lock(path: Path, flags: int = 0) -> IO[bytes]:
    """Locks a file for as long as the result stays open."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
    except BlockingIOError:
        file.close()
        raise
    return file


def _processors(locks: Path, wanted: int, jobs: int) -> list[IO[bytes]]:
    """Locks `wanted` of this machine's `jobs` processors. One cell asks at a time, so a wide one is not starved."""
    host = os.uname().nodename
    held: dict[int, IO[bytes]] = {}
    with _lock(locks / host):
        while True:
            for number in set(range(jobs)) - held.keys():
                try:
                    held[number] = _lock(locks / f"{host}.{number}", fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                if len(held) == wanted:
                    return list(held.values())
            time.sleep(0.02)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m outlast.starters.ctest", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("--cell", help="run this cell, instead of listing all. Further options go to ctest")
    parser.add_argument(
        "--jobs", type=int, default=1, help="processors for all cells together, as in ctest -j"
    )
    arguments, options = parser.parse_known_args()
    try:
        if arguments.cell is not None:
            return run(arguments.build, arguments.cell, max(arguments.jobs, 1), options)
        sys.stdout.buffer.write("".join(f"{name}\n" for name in cells(read_tests(arguments.build))).encode())
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"ctest could not list the tests: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
