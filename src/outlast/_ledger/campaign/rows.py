"""The tables of a campaign's ledger, and a type for the rows of each. Fields are in the columns' order."""

from enum import StrEnum

from msgspec import Struct, json

from outlast._ledger.database import Format

_VALUES = json.Decoder(dict[str, float])

FORMAT = Format(
    application_id=int.from_bytes(b"OLca"),
    steps=[
        [
            """CREATE TABLE sweeps (
                id INTEGER PRIMARY KEY, kind TEXT NOT NULL, started REAL NOT NULL, host TEXT NOT NULL,
                file TEXT NOT NULL
            )""",
            "CREATE TABLE definitions (digest TEXT PRIMARY KEY, keys TEXT NOT NULL)",
            """CREATE TABLE cells (
                id TEXT PRIMARY KEY, job TEXT NOT NULL, params TEXT NOT NULL, revision TEXT NOT NULL,
                round INTEGER NOT NULL
            ) WITHOUT ROWID""",
            """CREATE TABLE standings (
                fingerprint TEXT NOT NULL UNIQUE, cell TEXT NOT NULL, revision TEXT NOT NULL,
                passes INTEGER NOT NULL, tries INTEGER NOT NULL, reason TEXT, folder TEXT NOT NULL,
                next_rung INTEGER NOT NULL, alone INTEGER NOT NULL, attempt INTEGER, stage TEXT, outcome TEXT,
                rung INTEGER NOT NULL, samples TEXT
            )""",
            """CREATE TABLE attempts (
                id INTEGER PRIMARY KEY, cell TEXT NOT NULL, fingerprint TEXT NOT NULL,
                definition TEXT NOT NULL, revision TEXT NOT NULL, sweep INTEGER NOT NULL, round INTEGER,
                trial INTEGER NOT NULL, stage TEXT NOT NULL, repeat INTEGER NOT NULL, rung INTEGER NOT NULL,
                partition TEXT NOT NULL, started REAL NOT NULL, token TEXT, job_id TEXT, waiting TEXT,
                outcome TEXT NOT NULL, reason TEXT, final INTEGER NOT NULL, seconds REAL, metrics TEXT
            )""",
            "CREATE INDEX attempts_by_cell ON attempts (cell)",
            "CREATE INDEX open_attempts ON attempts (id) WHERE outcome = 'running'",
            "CREATE TABLE rotation (id INTEGER PRIMARY KEY, last TEXT, next TEXT, position INTEGER)",
            """CREATE TABLE bisections (
                id INTEGER PRIMARY KEY, cell TEXT NOT NULL, good TEXT NOT NULL, bad TEXT NOT NULL,
                started REAL NOT NULL, outcome TEXT NOT NULL, candidates TEXT NOT NULL, message TEXT
            )""",
        ]
    ],
)


def make_revision(commits: dict[str, str]) -> str:
    """A revision is the source's commit, then `name=commit` for each companion; without a source, empty."""
    return " ".join(f"{name}={commit}" if name else commit for name, commit in sorted(commits.items()))


def commits_of(revision: str) -> dict[str, str]:
    """By companion's name. The source's own name is empty."""
    return {name: commit for name, _, commit in (word.rpartition("=") for word in revision.split())}


def commit_of(revision: str) -> str | None:
    return revision.partition(" ")[0] or None


class Stage(StrEnum):
    BUILD = "build"
    RUN = "run"
    CLEANUP = "cleanup"


class Folder(StrEnum):
    """What a cell's scratch folder is good for."""

    GONE = "gone"  # removed, or kept only for people to look at
    OPEN = "open"  # a build has begun in it
    READY = "ready"  # built, or in use by a cell that has no build
    CLEANING = "cleaning"  # a cleanup has begun in it


class SweepRow(Struct, gc=False):
    id: int
    kind: str  # run, soak or bisect
    started: float
    host: str
    file: str  # the campaign file's name: several in one folder share a ledger


class CellRow(Struct, gc=False):
    """A cell id, whatever its definition."""

    id: str
    job: str
    params: str  # JSON
    revision: str  # the last that it ran on or was blocked at, bisections aside
    round: int = 0  # how many turns `soak` has given it


class CellState(Struct, gc=False):
    """What its attempts have made of a cell with one fingerprint. Resuming reads only this."""

    fingerprint: str
    cell: str
    revision: str
    passes: int = 0
    tries: int = 0
    reason: str | None = None  # set from a failure until the next pass
    folder: str = Folder.GONE
    next_rung: int = 1
    alone: bool = False  # it was running when a runner died
    # The last build or run that passed or finally failed:
    attempt: int | None = None
    stage: str | None = None
    outcome: str | None = None
    rung: int = 1
    samples: str | None = None  # JSON: each metric's values in the runs that `passes` counts


class Attempt(Struct, gc=False):
    id: int
    cell: str
    fingerprint: str
    definition: str  # a digest in `definitions`
    revision: str
    sweep: int
    round: int | None  # in `soak`
    trial: bool  # part of a bisection
    stage: str
    repeat: int
    rung: int
    partition: str
    started: float  # when it was committed, as `time.time()`
    token: str | None = None  # only if the command can outlive its runner
    job_id: str | None = None
    waiting: str | None = None  # why the scheduler has not started it
    outcome: str = "running"
    reason: str | None = None
    final: bool = False  # it failed the cell, unlike a timeout that has a rung below it
    seconds: float | None = None
    metrics: str | None = None  # JSON

    @property
    def counts(self) -> bool:
        """Towards its cell's state, unlike a cleanup or part of a bisection."""
        return not self.trial and self.stage != Stage.CLEANUP

    @property
    def values(self) -> dict[str, float]:
        """Its metrics, by name."""
        return _VALUES.decode(self.metrics) if self.metrics else {}


class Place(Struct):
    """Where `soak` is in its rotation, said in three ways so that it outlasts edits to the matrix."""

    id: int  # of the rotation: each campaign file, and each `--select` of it, has its own
    last: str
    next: str
    position: int


class Bisection(Struct):
    id: int
    cell: str
    good: str  # a commit
    bad: str  # a revision, since companions stay at the failing run's commits
    started: float
    outcome: str = "running"  # or found, range, failed
    candidates: str = ""  # commits, separated by spaces; one if found
    message: str | None = None
