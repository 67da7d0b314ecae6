"""The tables of a campaign's ledger, and a type for the rows of each. Fields are in the columns' order."""

import zlib
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Self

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
        ],
        [
            "ALTER TABLE attempts ADD fault TEXT",
            "ALTER TABLE attempts ADD cpu_seconds REAL",
            "ALTER TABLE attempts ADD peak_bytes INTEGER",
            "ALTER TABLE attempts ADD machine INTEGER",
            "ALTER TABLE attempts ADD load REAL",
            "ALTER TABLE standings ADD judging TEXT",
            "ALTER TABLE standings ADD runs INTEGER NOT NULL DEFAULT 0",
            "ALTER TABLE standings ADD broken_sets INTEGER NOT NULL DEFAULT 0",
            "ALTER TABLE standings ADD failures INTEGER NOT NULL DEFAULT 0",
            "ALTER TABLE bisections ADD metric TEXT",
            "CREATE TABLE machines (id INTEGER PRIMARY KEY, host TEXT, cpu TEXT, governor TEXT, kernel TEXT)",
            """CREATE TABLE first_definitions (
                id INTEGER PRIMARY KEY, job TEXT NOT NULL, definition TEXT NOT NULL, used INTEGER NOT NULL
            )""",
            """CREATE TABLE changes (
                id INTEGER PRIMARY KEY, cell TEXT NOT NULL, metric TEXT NOT NULL, fingerprint TEXT NOT NULL,
                before TEXT NOT NULL, since TEXT NOT NULL, attempt INTEGER NOT NULL, started REAL NOT NULL,
                old REAL NOT NULL, new REAL NOT NULL
            )""",
            """CREATE TABLE notices (
                id INTEGER PRIMARY KEY, file TEXT NOT NULL, event TEXT NOT NULL, cell TEXT NOT NULL,
                details TEXT NOT NULL, sent INTEGER NOT NULL
            )""",
            "CREATE TABLE test_results (id INTEGER PRIMARY KEY, packed BLOB NOT NULL)",
            "CREATE TABLE listings (id TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, lines TEXT NOT NULL)",
            """INSERT INTO first_definitions (job, definition, used)
                SELECT job, definition, max(attempts.id) FROM attempts JOIN cells ON cells.id = cell
                GROUP BY job, definition""",
            # Format 1 kept no value that was out of bounds, so that too has to be read from the log again.
            """UPDATE attempts SET fault = 'output' WHERE stage = 'run' AND outcome = 'failed' AND (
                reason GLOB 'a line matches *' OR reason GLOB 'no line matches *' OR reason GLOB 'metric * is *'
            )""",
            """UPDATE standings SET runs = passes + (
                reason NOTNULL AND EXISTS (SELECT 1 FROM attempts WHERE id = attempt AND fault NOTNULL)
            )""",
            """UPDATE standings SET passes = 0, broken_sets = tries
                WHERE reason GLOB 'metric * is *, * its * bound *'""",
            "CREATE TEMP TABLE failed (fingerprint TEXT PRIMARY KEY, times INTEGER)",
            """INSERT INTO failed
                SELECT fingerprint, count(*) FROM attempts WHERE final AND round ISNULL GROUP BY fingerprint""",
            """UPDATE standings SET failures = (SELECT times FROM failed WHERE fingerprint = standings.fingerprint)
                WHERE fingerprint IN (SELECT fingerprint FROM failed)""",
            "DROP TABLE failed",
        ],
        [
            # Format 1 judged a state by the definition that it ran under, and kept no value out of bounds.
            """UPDATE standings SET judging = (SELECT definition FROM attempts WHERE id = attempt)
                WHERE judging ISNULL""",
            """UPDATE attempts SET fault = 'unread'
                WHERE fault = 'output' AND reason GLOB 'metric * is *, * its * bound *'""",
            # Formats 1 and 2 matched patterns against escape codes, knew fewer numbers, and named benchmarks otherwise.
            "ALTER TABLE attempts ADD reread INTEGER NOT NULL DEFAULT 1",
            "ALTER TABLE standings ADD reread INTEGER NOT NULL DEFAULT 1",
            "CREATE TABLE run_bits (id TEXT PRIMARY KEY, first TEXT NOT NULL)",
        ],
        [
            "ALTER TABLE standings ADD rungs TEXT",
            """UPDATE standings SET rungs = (SELECT json_group_array(rung) FROM (
                SELECT rung, max(id) FROM attempts WHERE cell = standings.cell AND fingerprint = standings.fingerprint
                AND repeat BETWEEN 1 AND runs AND stage = 'run' AND (outcome = 'passed' OR fault NOTNULL)
                GROUP BY repeat ORDER BY repeat
            )) WHERE samples NOTNULL AND fingerprint IN (SELECT fingerprint FROM attempts WHERE rung > 1)""",
        ],
        ["ALTER TABLE bisections ADD old REAL", "ALTER TABLE bisections ADD new REAL"],
    ],
)


def make_revision(commits: dict[str, str]) -> str:
    """A revision is the source's commit, then `name=commit` for each companion; without a source, empty."""
    return " ".join(f"{name}={commit}" if name else commit for name, commit in sorted(commits.items()))


def commits_of(revision: str) -> dict[str, str]:
    """A revision's commits, by companion's name. The source's own name is empty."""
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


class Fault(StrEnum):
    """What failed a run whose command succeeded. Other judging keys may judge it otherwise."""

    OUTPUT = "output"  # `expect`, `reject`, or a metric that is missing; its `check` has not run
    BOUNDS = "bounds"
    UNREAD = "unread"  # like OUTPUT, but its reason is not to be trusted: its output is read again


class SweepRow(Struct, gc=False):
    id: int
    kind: str  # run, at (`run --at`), soak or bisect
    started: float
    host: str
    file: str  # the campaign file's name: several in one folder share a ledger


class Definition(Struct):
    digest: str
    keys: str  # JSON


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
    samples: str | None = None  # JSON: each metric's value, or null, for each of the latest set of repeats
    judging: str | None = None  # a digest of the keys that judged that set, or of the whole definition
    runs: int = 0  # repeats in that set, whether they are judged to pass or not
    broken_sets: int = 0  # those of `tries` that only a whole set of repeats makes up for
    failures: int = 0  # tries that have failed since it was begun; a pass does not reset it
    reread: bool = False  # its runs have yet to be read as this release reads output
    rungs: str | None = None  # JSON: the rung that each repeat in `samples` passed on, unless all are 1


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
    repeat: int  # 0 for a warm-up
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
    fault: str | None = None
    cpu_seconds: float | None = None
    peak_bytes: int | None = None
    machine: int | None = None  # an id in `machines`
    load: float | None = None  # the machine's load average when the command began
    reread: bool = False  # an earlier release read its output, and may have read it otherwise

    @property
    def has_failed(self) -> bool:
        """Whether it has failed its cell by a result of its own. One that was lost has none."""
        return bool(self.final) and self.outcome != "lost"

    @property
    def is_trial_result(self) -> bool:
        """Whether a bisection has judged a commit by it."""
        return bool(self.trial and (self.is_sample or self.has_failed))

    @property
    def is_sample(self) -> bool:
        """Whether it is a repeat whose command succeeded, and which no `check` has failed."""
        return self.stage == Stage.RUN and self.repeat > 0 and (self.outcome == "passed" or bool(self.fault))

    @property
    def counts(self) -> bool:
        """Whether it counts towards its cell's state, which a cleanup or part of a bisection does not."""
        return not self.trial and self.stage != Stage.CLEANUP

    @property
    def values(self) -> dict[str, float]:
        """The values of its metrics, by name."""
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
    outcome: str = "running"  # or found, range, failed, or stopped at a limit
    candidates: str = ""  # commits, separated by spaces; one if found
    message: str | None = None
    metric: str | None = None  # the one whose change is looked for, instead of a failure
    old: float | None = None  # that metric at the parent of the commit that was found, and at the commit
    new: float | None = None


class Machine(Struct, frozen=True):
    """Where a command ran. What the machine does not say is empty."""

    id: int
    host: str
    cpu: str
    governor: str
    kernel: str

    @property
    def kind(self) -> tuple[str, str, str]:
        """What machines must share to measure alike, as a cluster's nodes do."""
        return self.cpu, self.governor, self.kernel


class FirstDefinition(Struct):
    """A definition whose whole digest, judging keys and all, is in the fingerprints of stored results."""

    id: int
    job: str
    definition: str
    used: int  # higher if more recently


class RunBits(Struct):
    """Which of a job's inputs were executable when their contents were first seen."""

    id: str  # a digest of their names and contents
    first: str  # a digest of the names of those that were


class Change(Struct):
    """A step that `soak` found in a metric's history."""

    id: int
    cell: str
    metric: str
    fingerprint: str  # the cell's at `since`
    before: str  # the revisions of the last turn before the step, and of the first after it
    since: str
    attempt: int  # the first after the step
    started: float  # that attempt's
    old: float  # the medians on either side
    new: float


class Notice(Struct):
    """An event for `[notify]`. It is in the ledger before it is sent, so that a kill loses none."""

    id: int
    file: str
    event: str
    cell: str
    details: str  # JSON
    sent: bool = False


class TestCase(Struct, array_like=True, gc=False):
    """One test of a run's JUnit files."""

    classname: str
    name: str
    outcome: str  # passed, failed or skipped
    seconds: float
    message: str

    @property
    def title(self) -> str:
        return self.name if self.classname in ("", self.name) else f"{self.classname}.{self.name}"


class TestResults(Struct):
    """A run's tests. Packed, since a soak stores thousands of the same names at each turn."""

    id: int  # the attempt's
    packed: bytes

    @classmethod
    def pack(cls, attempt: int, cases: Sequence[Sequence[Any]]) -> Self:
        return cls(attempt, zlib.compress(json.encode(cases)))

    @property
    def cases(self) -> list[TestCase]:
        return json.decode(zlib.decompress(self.packed), type=list[TestCase])


class Listing(Struct):
    """The last values that a command gave for an axis."""

    id: str  # the campaign file's name, a space, and the id of the cell that lists them
    fingerprint: str  # that cell's
    lines: str


TABLES: dict[type[Struct], str] = {
    Attempt: "attempts",
    Bisection: "bisections",
    CellRow: "cells",
    CellState: "standings",
    Change: "changes",
    Definition: "definitions",
    FirstDefinition: "first_definitions",
    Listing: "listings",
    Machine: "machines",
    Notice: "notices",
    Place: "rotation",
    RunBits: "run_bits",
    SweepRow: "sweeps",
    TestResults: "test_results",
}
