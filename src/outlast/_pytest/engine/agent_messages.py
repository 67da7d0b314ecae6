"""What the main process and an agent say to each other, besides the run's own events."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from outlast._ledger.history import Known
from outlast._ledger.results import Learned, Offer, Stored, StoredRecord
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Finding, Test
from outlast._pytest.engine.schedule.executor import Stop
from outlast._pytest.ipc import messages, pickling
from outlast._remote.data import Codec, Form
from outlast._scheduler.model import Outcome

# To an agent


class Invocation(NamedTuple):
    """What an agent needs to collect as the main process does. Paths are as they are on its machine."""

    number: int  # of its machine, from 0
    machines: int
    jobs: int | None  # where it differs from machine to machine
    argv: list[str]
    arguments: list[str]
    absent_paths: list[str]
    path: list[str]  # for `sys.path`
    root: str  # rootdir, on the main process's machine
    plugins: list[str | bytes]
    random_state: Any
    plugin_data: bytes  # a pickle: this way only, the sender is the one who runs code on the other's machine
    worker_input: dict[str, Any]  # of its first worker, which it passes for while it collects
    plugins_configure_workers: bool


class Suite(NamedTuple):
    """What the main process has collected. From here on, a test travels as its place in `nodeids`."""

    nodeids: list[str]  # in the order in which they are to start
    planned: int  # the rest are those that a resumed run has finished
    deselected: list[str] | None  # None if it has not collected them all
    errors: int
    known: dict[str, Known]
    offer: Offer | None
    journal: str | None  # of the files that the run writes, which machines may share

    def pack(self) -> "PackedSuite":
        return PackedSuite(zlib.compress(_SUITE_CODEC.encode(self), 1))


class PackedSuite(NamedTuple):
    """A suite that is encoded and compressed once, however many machines it goes to."""

    data: bytes

    def unpack(self) -> Suite:
        return cast(Suite, _SUITE_CODEC.decode(zlib.decompress(self.data)))


_SUITE_CODEC = Codec([Suite, Known, Offer, Stored, StoredRecord])


class Deal(NamedTuple):
    places: list[int]
    failures: dict[int, int]  # so far, for those that are retries


class GiveBack(NamedTuple):
    """Asks for unstarted tests back, and is answered with `GivenBack`."""

    blocks: int  # tests, with a group counted as one


class Failures(NamedTuple):
    total: int


class FailureAcknowledged(NamedTuple):
    """The main process has acted on a failure. Where failures can stop the run, an agent waits for this."""


class WorkerConfigured(NamedTuple):
    environment: dict[str, str]
    worker_input: dict[str, Any]


class RunAgain(NamedTuple):
    tests: list[Test]


class Explain(NamedTuple):
    failures: list[list[Attempt]]
    attempts: list[Attempt]


class Finish(NamedTuple):
    pass


# From an agent, in lists


class Ready(NamedTuple):
    jobs: int
    forks: bool


class Differs(NamedTuple):
    text: str


class GivenBack(NamedTuple):
    tests: list[Test]


class InFlight(NamedTuple):
    running: list[ev.Running]  # where `since` is seconds before now


class ConfigureWorker(NamedTuple):
    """Asks the main process's plugins to configure a new worker, and is answered with `WorkerConfigured`."""

    number: int
    slot: int


class PluginData(NamedTuple):
    adapter: str
    data: Any


class RanAgain(NamedTuple):
    attempts: list[Attempt]


class Explained(NamedTuple):
    test: Test
    finding: Finding


class Finished(NamedTuple):
    """The agent's workers have gone, and all their messages have been passed on."""


_RECORDS = [
    *(
        kind
        for kind in (*globals().values(), *vars(messages).values())
        if isinstance(kind, type) and kind.__module__ in (__name__, messages.__name__)
    ),
    *(Attempt, Finding, Learned, Outcome, Stop),
    *(ev.WorkerStarted, ev.WorkerExited, ev.RetryStarted, ev.Running),
    *(ev.ErrorOutsideTests, ev.ProcessLeaked, ev.Notice),
]


def _shown_form(kind: type, base: type | None) -> Form:
    def rebuild(parts: list[Any]) -> object:
        value = kind(parts[2]) if base else kind()
        value.texts = str(parts[0]), str(parts[1])
        return value

    return Form(lambda value: [*value.texts, base and base(value)], rebuild)


class Language:
    """One end's codec, and its tests by their places."""

    def __init__(self) -> None:
        self.tests: Sequence[Test] = ()
        self.places: dict[Test, int] = {}
        stand_ins = {
            pickling.Shown: None,
            pickling.ShownDict: dict,
            pickling.ShownList: list,
            pickling.ShownTuple: tuple,
        }
        forms: dict[type, Form] = {kind: _shown_form(kind, base) for kind, base in stand_ins.items()}
        forms[Test] = Form(lambda test: self.places[test], lambda place: self.tests[place])
        self.codec = Codec(_RECORDS, forms)

    def learn(self, tests: Sequence[Test]) -> None:
        self.tests, self.places = tests, {test: place for place, test in enumerate(tests)}


def in_the_run(local: int, machine: int, machines: int) -> int:
    """The run's number for a machine's slot or worker. Each machine has every n-th, whatever the others take."""
    return local * machines + machine
