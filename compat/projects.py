"""Reading the list of projects. `projects.toml` explains each key."""

import shlex
from pathlib import Path
from typing import Literal

import msgspec

Side = Literal["plain", "xdist", "outlast"]
SIDES: tuple[Side, ...] = ("plain", "xdist", "outlast")

# A fault of outlast's while it is switched off must not reach the two references.
_FLAGS: dict[Side, str] = {
    "plain": "-p no:outlast -n 0",  # some projects have `-n` in their own settings
    "xdist": "-p no:outlast -n 2",
    "outlast": "--outlast-jobs=2",
}


class Limit(msgspec.Struct, forbid_unknown_fields=True):
    why: str
    outlast: str
    xdist: str = ""


class Project(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    version: str
    kind: str
    tests_in: Literal["sdist", "wheel"] = "sdist"
    requirements: str = ""
    remove: list[str] = []
    arguments: str = ""
    environment: dict[str, str] = {}
    unsteady: str = ""
    part: str = ""
    fail_one_in: int = 100
    limit: Limit | None = None

    def command_line(self, side: Side) -> list[str]:
        cures = {"xdist": self.limit.xdist, "outlast": self.limit.outlast} if self.limit else {}
        return shlex.split(f"{self.arguments} {_FLAGS[side]} {cures.get(side, '')}")


class Catalogue(msgspec.Struct, forbid_unknown_fields=True):
    released_before: str
    projects: list[Project]


def load() -> Catalogue:
    return msgspec.toml.decode(Path(__file__).with_name("projects.toml").read_bytes(), type=Catalogue)
