"""Follows a page of the manual as a reader would. As a script, it does so with the outlast on PATH.

A block whose first line is a comment with a file's name is saved under that name. In a `console` block each command is
run, and each line below it must be in its output. Numbers and spacing may differ, and `...` stands for any text.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

FOLLOWED = (
    "tutorial-pytest",
    "tutorial-campaign",
    "leaks",
    "flaky",
    "frameworks",
    "reframe",
    "sites",
)


def follow(page, folder, run):
    """`run` takes a shell command, and returns its output. Returns how many there were."""
    commands = 0
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    ):
        if named := re.match(r"(?:#|//) (\S+\.\w+)\n", block):
            (folder / named[1]).write_text(block, "utf-8")
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:] if language == "console" else ():
            command, *shown = step.splitlines()
            output, commands = run(command), commands + 1
            assert "Traceback (most" not in output, output
            for line in shown:
                assert re.search(_pattern(line), output, re.MULTILINE), f"{command}\nlacks: {line}\n{output}"
    return commands


def _pattern(line):
    # A measurement may end in a verdict or in `unsure`, and counts of cells and tests have to be exact.
    loose = {r"\.\.\.": ".*", r"\s+": r"\s+", r"\d+\.\d+|\d{3,}": r"[\d.]+", "^worse": "(worse|unsure)"}
    pieces = re.split(f"({'|'.join(loose)})", line)
    return "".join(
        next((loose[each] for each in loose if re.fullmatch(each, piece)), re.escape(piece))
        for piece in pieces
    )


def _shell(folder):
    options = {
        "shell": True,
        "cwd": folder,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    return lambda command: subprocess.run(f"COLUMNS=160; export COLUMNS; {command}", **options).stdout


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {follow(Path(name), Path(folder), _shell(folder))} commands did as it says")
