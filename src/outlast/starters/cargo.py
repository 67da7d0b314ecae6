"""Lists a Cargo workspace's tests as cells, and runs one cell.

A cell is `lib/NAME`, or `KIND/TARGET/NAME` for a test of a binary, an integration test, a benchmark or an example. A
target with `harness = false` cannot list its tests, so it is one cell, `KIND/TARGET`. So are all doctests, as `doc`.
"""

import argparse
import json
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

IGNORED = 77  # the exit status for a test that is marked `#[ignore]`

_NAMED_KINDS = ("bin", "test", "bench", "example")  # every other kind is a library


def cells(cargo: list[str]) -> Iterator[str]:
    # Cargo selects a kind and a name in all packages at once. Naming a package would change the features, and rebuild.
    has_harness: dict[str, bool] = {}
    has_doctests = False
    metadata = json.loads(_output([cargo[0], "metadata", "--no-deps", "--format-version=1"]))
    for line in _output([*cargo, "--no-run", "--message-format=json"]).splitlines():
        built = json.loads(line) if line.startswith("{") else {}
        if (
            built.get("reason") != "compiler-artifact"
            or built["package_id"] not in metadata["workspace_members"]
        ):
            continue
        name, kind = built["target"]["name"], built["target"]["kind"][0]
        has_doctests |= built["target"]["doctest"]
        if built["profile"]["test"] and built["executable"]:
            manifest = tomllib.loads(Path(built["manifest_path"]).read_text("utf-8-sig"))
            if kind in _NAMED_KINDS:
                target = f"{kind}/{name}"
                tables = [each for each in manifest.get(kind, []) if each.get("name") == name]
            else:
                target, tables = "lib", [manifest.get("lib", {})]
            has_harness[target] = has_harness.get(target, True) and all(
                each.get("harness", True) for each in tables
            )
    for target in sorted(has_harness):
        if has_harness[target]:
            listing = _output([*cargo, *_parse(target)[0], "--", "--list", "--format=terse"])
            yield from (
                f"{target}/{name}"
                for name in re.findall(r"^(.+): (?:test|benchmark)$", listing, re.MULTILINE)
            )
        else:
            yield target
    if has_doctests:
        yield "doc"


def run(cargo: list[str], cell: str) -> int:
    selection, name = _parse(cell)
    if not name:
        return int(subprocess.run([*cargo, *selection], check=False).returncode != 0)
    passed = False
    with subprocess.Popen([*cargo, *selection, "--", "--exact", name], stdout=subprocess.PIPE) as process:
        assert process.stdout
        for line in process.stdout:
            passed |= bool(re.match(rb"test result: .*ok.*\. [1-9][0-9]* passed", line))
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    return 1 if process.returncode else 0 if passed else IGNORED


def _parse(cell: str) -> tuple[list[str], str]:
    """Cargo's options for a cell's target, and the name of its test, which is empty for a whole target."""
    kind, _, name = cell.partition("/")
    if kind not in _NAMED_KINDS:
        return [f"--{kind}"], name
    target, _, name = name.partition("/")
    return [f"--{kind}={target}"], name


def _output(command: list[str]) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.decode(errors="replace")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m outlast.starters.cargo", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--cell", help="run this cell, instead of listing all. Further options go to `cargo test`"
    )
    arguments, options = parser.parse_known_args()
    cargo = ["cargo", "test", "--workspace", *options]
    try:
        if arguments.cell is not None:
            return run(cargo, arguments.cell)
        sys.stdout.buffer.write("".join(f"{name}\n" for name in cells(cargo)).encode())
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"cargo could not be asked: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
