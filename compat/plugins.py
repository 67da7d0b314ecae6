"""Runs the cases of real pytest plugins, and prints their results as a Markdown table.

    python -m compat.plugins [pytest's arguments]

With COMPAT_ALL=1 a case also runs in preloaded and spawned workers, and under pytest-xdist and plain pytest.
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

REPOSITORY = Path(__file__).resolve().parent.parent
TESTS = "tests/pytest_plugin/compat/plugins"
CASES = ("pass", "fail", "replacement", "crash")
HEADINGS = ("Plugin", "Version", "Passing", "Failing", "Replacement", "Crash", "Workers")


@dataclass(frozen=True)
class Result:
    plugin: str
    version: str
    case: str
    runner: str
    start: str
    right: bool


def read_results(junit: Path) -> list[Result]:
    results = []
    for testcase in ElementTree.parse(junit).iter("testcase"):
        said = {each.attrib["name"]: each.attrib["value"] for each in testcase.iter("property")}
        if "plugin" in said:
            right = not any(child.tag in ("failure", "error", "skipped") for child in testcase)
            start = said.get("start", "")
            results.append(
                Result(said["plugin"], said["version"], said["case"], said["runner"], start, right)
            )
    return results


def verdict(results: list[Result]) -> str:
    if wrong := dict.fromkeys(result.runner for result in results if not result.right):
        return f"**wrong** ({', '.join(wrong)})"
    return "right" if results else "not run"


def table(results: list[Result]) -> str:
    by_plugin = defaultdict(list)
    for result in results:
        by_plugin[result.plugin, result.version].append(result)
    rows: list[tuple[str, ...]] = [HEADINGS, ("---",) * len(HEADINGS)]
    # The run of all plugins together has no version, and comes last.
    for plugin, version in sorted(by_plugin, key=lambda key: (not key[1], key[0].removeprefix("pytest-"))):
        own = by_plugin[plugin, version]
        verdicts = [verdict([result for result in own if result.case == case]) for case in CASES]
        starts = {result.start for result in own if result.runner.startswith("auto") and result.start}
        rows.append((plugin, version, *verdicts, ", ".join(sorted(starts))))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        junit = Path(scratch, "results.xml")
        command = [sys.executable, "-m", "pytest", TESTS, "-q", "--tb=no", f"--junitxml={junit}", *arguments]
        code = subprocess.run(command, cwd=REPOSITORY, stdout=sys.stderr, check=False).returncode
        if junit.exists():
            print(table(read_results(junit)))
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
