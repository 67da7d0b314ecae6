"""The scheduler's nouns: units, pools and leases, and the events and commands that speak of them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from types import MappingProxyType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

NOTHING: Mapping[str, float] = MappingProxyType({})


class Outcome(StrEnum):
    """How one attempt ended."""

    PASSED = "passed"
    FAILED = "failed"
    TIMEOUT = "timeout"
    LOST = "lost"
    CANCELLED = "cancelled"


class Verdict(StrEnum):
    """How a unit ended, after all its attempts."""

    PASSED = "passed"
    FAILED = "failed"
    DEFERRED = "deferred"  # cancelled or held back, through no fault of its own


class Again(StrEnum):
    """Why a unit gets another attempt."""

    NEXT_RUNG = "next rung"
    RETRY = "retry"


@dataclass(frozen=True, slots=True)
class Pool:
    """Slots that share a budget. A resource that has no budget holds nobody back."""

    slots: int
    budget: Mapping[str, float] = field(default_factory=dict)
    machine: str = ""  # an exclusive lease overlaps nothing in any pool of its machine
    longest_lease: int = 1  # in units; a group may exceed it
    devices: Sequence[str] = ()  # dealt round the slots; one may be listed twice
    device_budgets: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # shared by its slots

    def device_of(self, slot: int) -> str:
        return self.devices[slot % len(self.devices)] if self.devices else ""


@dataclass(frozen=True, slots=True)
class Breaker:
    """Defers the units that share `key` once `after` distinct members have failed in a row."""

    key: Hashable
    after: int
    member: Hashable
    completes: bool = True  # whether this unit's pass is its member's, and so ends the streak


@dataclass(eq=False, slots=True)
class Unit(Generic[T]):
    """One piece of work. Its caller sets the first block of fields and only reads the second."""

    payload: T
    rank: int  # lower starts first; only units of consecutive rank share a lease
    pool: str = ""
    needs: Mapping[str, float] = field(default_factory=lambda: NOTHING)
    exclusive: bool = False
    group: Hashable | None = None  # a lease never ends between neighbours of one group
    cost: float = 1.0  # expected time, in any unit common to the pool
    rungs: int = 1
    retries: int = 0
    breaker: Breaker | None = None
    rung: int = 1  # the scheduler moves it on
    processes: int = 0  # that it starts together, each with a slot, a device and `needs` of its own

    failures: int = 0
    verdict: Verdict | None = None

    # The scheduler keeps no table of units, so that a caller which forgets settled ones has flat memory.
    _lease: "Lease[T] | None" = None


@dataclass(eq=False, slots=True)
class Lease(Generic[T]):
    """Permission to run `units` in order in one slot, while holding the resources in `holds`."""

    pool: str
    slot: int
    units: list[Unit[T]]
    holds: Mapping[str, float]
    exclusive: bool
    quiet: bool = False  # a retry: nothing else runs in any pool
    device: str | None = None  # its slot's, if it holds nothing but that device's resources
    other_slots: Sequence[int] = ()  # for a unit of several processes, unless it is exclusive

    _unfinished: int = 0
    _recall: "Recall[T] | None" = None  # the last that was sent


# Events: what has happened.


@dataclass(slots=True)
class Added(Generic[T]):
    """New units. The scheduler knows no dependencies: add a unit once it is ready."""

    units: Sequence[Unit[T]]


@dataclass(slots=True)
class Adopted(Generic[T]):
    """A new unit is already running. It is answered with a `Start` at once, even beyond the pool's limits."""

    unit: Unit[T]


@dataclass(slots=True)
class Finished(Generic[T]):
    """An attempt has a result. That says nothing of its lease, which may be released before or after."""

    unit: Unit[T]
    outcome: Outcome
    retryable: bool = True  # or else a failure of this kind is final, whatever retries are left
    last: bool = False  # the unit gets no other attempt now, not even on its next rung


@dataclass(slots=True)
class Returned(Generic[T]):
    """A lease goes on without these unstarted units."""

    lease: Lease[T]
    units: Sequence[Unit[T]]


@dataclass(slots=True)
class Released(Generic[T]):
    """A lease's slot and resources are free. Each unit not listed as unstarted still owes its `Finished`."""

    lease: Lease[T]
    unstarted: Sequence[Unit[T]] = ()


@dataclass(slots=True)
class Strained:
    """While the machine is strained, a single unit starts, and only when nothing else runs."""

    strained: bool


@dataclass(slots=True)
class Stopped:
    """Nothing may start any more."""


@dataclass(slots=True)
class Withdrawn:
    """The last units in the queue are wanted on another machine, and are settled here as deferred."""

    blocks: int  # how many at most, with a group counted as one


Event = Added[T] | Adopted[T] | Finished[T] | Returned[T] | Released[T] | Strained | Stopped | Withdrawn


# Commands: what the executor is to do, or to know.


@dataclass(slots=True)
class Start(Generic[T]):
    lease: Lease[T]


@dataclass(slots=True)
class Recall(Generic[T]):
    """Asks for a lease's unstarted units back, in a `Returned`. The group in progress stays, unless `everything`."""

    lease: Lease[T]
    everything: bool


@dataclass(slots=True)
class Requeued(Generic[T]):
    """The attempt that has just finished was not the unit's last."""

    unit: Unit[T]
    why: Again


@dataclass(slots=True)
class Settled(Generic[T]):
    unit: Unit[T]
    verdict: Verdict


@dataclass(slots=True)
class Tripped:
    breaker: Breaker


Command = Start[T] | Recall[T] | Requeued[T] | Settled[T] | Tripped


def describe(message: Any) -> str:
    """One line on an event or a command, for the debug log."""
    parts = (f"{each.name}={_brief(getattr(message, each.name))}" for each in fields(message))
    return " ".join([type(message).__name__, *parts])


def _brief(value: object) -> str:
    match value:
        case Unit():
            return str(value.payload)
        case Lease():
            terms = "quiet" if value.quiet else "exclusive" if value.exclusive else dict(value.holds)
            return f"({value.pool} slot {value.slot}: {_brief(value.units)} {terms})".replace("( ", "(")
        case Sequence() if not isinstance(value, str):
            more = f" and {len(value) - 1} more" if len(value) > 1 else ""
            return f"[{_brief(value[0])}{more}]" if value else "[]"
    return str(value)
