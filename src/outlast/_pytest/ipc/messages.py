"""What the processes say to each other, and how it is framed. Runs in every process."""

import contextlib
import datetime
import io
import pickle
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

Report = dict[str, Any]  # as pytest's serialisation hooks make and read it


class Parting(StrEnum):
    """Why a worker went, in the words of the summary."""

    FINISHED = "with nothing left to do"
    FAILURE = "after a failure"
    CRASH = "after a crash"
    TIMEOUT = "after a timeout"
    DIED_IDLE = "after dying between tests"
    MEMORY = "for growing too large"
    BATCH = "at the end of a batch"
    ALWAYS = "after every test"
    FRESH = "for a test that wants its own"
    RESOURCE = "to free a resource"


class Brief(NamedTuple):
    """Main process to template: start this worker."""

    number: int  # counts the run's workers
    slot: int
    recycle: str
    batch_size: int | None
    max_rss: int | None
    max_output: int
    temp: str | None
    environment: dict[str, str]
    worker_input: dict[str, Any]
    command: list[str]  # empty to run in the fork itself
    meet: tuple[int, float] | None  # wait for the worker in this slot, and then for so many seconds


class Hired(NamedTuple):
    number: int
    pid: int


class Exited(NamedTuple):
    number: int
    code: int
    error: str = ""  # why it could not be started


class WarningNote(NamedTuple):
    module: str
    category: str
    text: str
    filename: str
    lineno: int
    line: str | None
    has_source: bool


class Progress(NamedTuple):
    """Reports that a death later in this test must not lose."""

    reports: list[Report]


# All there is to three passing reports that carry nothing else: the location, the keywords, and the duration,
# start and stop of each phase.
PlainPass = tuple[tuple[str, int | None, str], Any, list[tuple[float, float, float]]]


class Done(NamedTuple):
    """The commonest message travels as a bare tuple, which pickles several times faster."""

    reports: list[Report] | PlainPass
    failed: bool
    started: float
    seconds: float
    peak: int  # the most that this test added to the worker's memory
    grown: int  # the most that the worker had grown by during it
    notes: dict[str, Any]  # whatever is rare: warnings, properties, fixtures' times, adapters' data


class Dry(NamedTuple):
    """The worker has taken every order, and waits for another."""


class Halt(NamedTuple):
    """Something in the worker ends the whole run."""

    kind: str  # exit, interrupt, stop, fail, usage or internal
    message: str
    code: int | None = None


class Leaving(NamedTuple):
    parting: str
    errors: list[str]
    notes: dict[str, Any]


class Shown:
    """Stands in for a value that cannot travel, and prints as it did."""

    texts: tuple[str, str]

    def __str__(self) -> str:
        return self.texts[0]

    def __repr__(self) -> str:
        return self.texts[1]


class ShownDict(Shown, dict[Any, Any]):
    pass


class ShownList(Shown, list[Any]):
    pass


class ShownTuple(Shown, tuple[Any, ...]):
    pass


def shown(text: str) -> Shown:
    stand_in = Shown()
    stand_in.texts = text, text
    return stand_in


_CONTAINERS = {dict: ShownDict, list: ShownList, tuple: ShownTuple}

# Nothing else is rebuilt: the main process must not import or run a test's code, nor a shared ledger's.
_TRAVELLERS = {
    *((__name__, kind.__name__) for kind in (Brief, Hired, Exited, WarningNote, Progress)),
    *((__name__, kind.__name__) for kind in (Dry, Halt, Leaving, Shown, *_CONTAINERS.values())),
    *(("builtins", name) for name in ("dict", "list", "tuple", "str", "int", "float", "complex")),
    *(("datetime", name) for name in ("date", "time", "datetime", "timedelta", "timezone")),
    ("decimal", "Decimal"),
}


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        zone = value.tzinfo if isinstance(value, datetime.datetime | datetime.time) else None
        if (kind.__module__, kind.__name__) in _TRAVELLERS and isinstance(zone, datetime.timezone | None):
            return NotImplemented
        try:
            texts = str(value), repr(value)
        except Exception:
            texts = (f"<unprintable {kind.__name__}>",) * 2
        with contextlib.suppress(Exception):
            for base, stand_in in _CONTAINERS.items():
                if isinstance(value, base):
                    return stand_in, (base(value),), {"texts": texts}
            for scalar in (str, int, float):
                if isinstance(value, scalar) and str(scalar(value)) == texts[0]:
                    return scalar, (texts[0],)
        return Shown, (), {"texts": texts}


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _TRAVELLERS:
            raise pickle.UnpicklingError(f"{module}.{name} is not a message")
        return super().find_class(module, name)


def pack(message: object, _buffer: type[io.BytesIO] = io.BytesIO) -> bytes:
    buffer = _buffer()
    _Packer(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


def unpack(data: bytes | bytearray) -> Any:
    return _Unpacker(io.BytesIO(data)).load()


def frame(message: object) -> bytes:
    data = pack(message)
    return len(data).to_bytes(8) + data


class Inbox:
    """Turns a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 8 and len(buffer) >= (end := 8 + int.from_bytes(buffer[:8])):
            body = buffer[8:end]
            del buffer[:end]
            yield unpack(body)
