"""What the runs of a project found, kept as JSON so that one table can be made of several sittings."""

import hashlib

import msgspec

from compat.home import REPOSITORY, Home
from compat.projects import Project


class Run(msgspec.Struct):
    code: int | None  # None after a timeout
    seconds: float
    outcomes: dict[str, list[str]]
    not_forked: str = ""  # outlast's notice, if it did not fork
    stood_down: bool = False  # outlast was asked for, and started no worker


class Result(msgspec.Struct):
    plain: Run
    xdist: Run | None
    outlast: Run
    in_turn: bool = True  # whether the three ran one after another, so that their times compare


class Kept(msgspec.Struct):
    result: Result
    suite: str
    outlast: str


def save(project: Project, result: Result) -> None:
    kept = Kept(result, _suite_digest(project), outlast_digest(project))
    Home(project).result.write_bytes(msgspec.json.encode(kept))


def load(project: Project) -> Kept | None:
    """None unless the project has run as it is now listed."""
    try:
        kept = msgspec.json.decode(Home(project).result.read_bytes(), type=Kept)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return kept if kept.suite == _suite_digest(project) else None


def outlast_digest(project: Project) -> str:
    sources = [path.read_bytes() for path in sorted(REPOSITORY.glob("src/**/*.py"))]
    return _digest(project.command_line("outlast"), sources)


def _suite_digest(project: Project) -> str:
    """Leaves out outlast's own flags, so that a new cure can be tried against the kept references."""
    return _digest(
        project.command_line("xdist"),
        project.requirements,
        project.environment,
        project.unsteady,
        project.fail_one_in,
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()
