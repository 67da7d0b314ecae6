"""Cores for commands with `cpus`, on this machine. All else that this process has started is kept off them.

A command gets its cores from its supervisor, whose affinity it inherits. The other processes are moved when cores are
taken, and moved back when they are free again.
"""

import asyncio
import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from outlast._system.grouping import grouped_by
from outlast._system.quantities import counted
from outlast._system.unpatched import kernel_text

_SYSFS = Path("/sys/devices/system/cpu")
_WALKS = 5  # a process may fork while it is being moved


class TooFewCores(Exception):
    """The command could not start even on an idle machine."""


class Core(NamedTuple):
    node: str  # its NUMA node
    threads: tuple[int, ...]  # its CPUs, as the kernel numbers them


def read_cores(cpus: Collection[int], sysfs: Path = _SYSFS) -> list[Core]:
    """The cores that these CPUs belong to. Where the kernel does not say, each is a core."""
    found: dict[tuple[str, str], list[int]] = defaultdict(list)
    for cpu in sorted(cpus):
        folder = sysfs / f"cpu{cpu}"
        siblings = kernel_text(folder / "topology/thread_siblings_list") or str(cpu)
        found[next((each.name for each in folder.glob("node*")), ""), siblings].append(cpu)
    return [Core(node, tuple(threads)) for (node, _), threads in found.items()]


def choose(
    cores: Sequence[Core], taken: Collection[int], count: int, *, shares: bool, others: bool
) -> list[Core] | None:
    """The free cores for a command, or None if it has to wait for some.

    What it gets depends on the machine and not on how busy that is, or else its runs would not measure alike: whole
    cores unless there are too few, and those of one NUMA node unless none is large enough. One core is left over if
    the command itself `shares` the rest, or if `others` do.
    """
    if len(cores) < max(count + shares, 2):
        cores = [Core(core.node, (thread,)) for core in cores for thread in core.threads]
    # From the last, since the first CPU is the likeliest to serve interrupts.
    free = [core for core in reversed(cores) if not any(thread in taken for thread in core.threads)]
    if len(free) < count + (shares or others):
        return None
    nodes = dict.fromkeys(core.node for core in reversed(cores))
    by_node = [[core for core in free if core.node == node] for node in nodes]
    if any(sum(core.node == node for core in cores) >= count for node in nodes):
        fitting = [own for own in by_node if len(own) >= count]
        return max(fitting, key=len)[:count] if fitting else None
    return [core for own in sorted(by_node, key=len, reverse=True) for core in own][:count]


@dataclass(eq=False)
class Claim:
    """One command's place on the machine's cores."""

    token: str
    wanted: Mapping[str, int]  # as in `Command.cpus`
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    is_cancelled: bool = False
    held: set[int] = field(default_factory=set)  # with the threads that stay idle beside those in use
    cpus: dict[str, list[int]] = field(default_factory=dict)
    supervisor: int | None = None

    @property
    def shares(self) -> bool:
        """Whether the command itself runs on the cores that nobody has taken."""
        return "" not in self.wanted

    @property
    def variables(self) -> dict[str, str]:
        return {
            f"OUTLAST_CPUS_{part}".rstrip("_"): ",".join(map(str, own)) for part, own in self.cpus.items()
        }


class Cores:
    """Claims are met in the order of arrival, so none starves."""

    def __init__(self) -> None:
        self._waiting: dict[str, Claim] = {}  # by token
        self._active: dict[str, Claim] = {}
        self._taken: set[int] = set()
        self._shared: set[int] | None = None  # where the other processes are; None until they have been moved

    @functools.cached_property
    def _all(self) -> set[int]:
        return os.sched_getaffinity(0)

    @functools.cached_property
    def _cores(self) -> list[Core]:
        return read_cores(self._all)

    def claim(self, token: str, wanted: Mapping[str, int]) -> Claim:
        claim = Claim(token, wanted)
        if wanted and not hasattr(os, "sched_setaffinity"):
            raise TooFewCores("`cpus` needs Linux")
        if wanted and (count := sum(wanted.values()) + claim.shares) > len(self._all):
            raise TooFewCores(
                f"`cpus` takes {counted(count, 'CPU')} in all, and outlast has {len(self._all)} here"
            )
        self._waiting[token] = claim
        self._admit()
        return claim

    def cancel(self, token: str) -> None:
        # One that has just been granted may not have begun to start its command.
        if claim := self._waiting.pop(token, None) or self._active.get(token):
            claim.is_cancelled = True
            claim.decided.set()
            self._admit()

    def confine(self, claim: Claim, supervisor: int) -> None:
        """Put the supervisor where its command is to run."""
        claim.supervisor = supervisor
        if self._shared is not None:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(supervisor, claim.cpus.get("", self._shared))

    def release(self, claim: Claim) -> None:
        self._waiting.pop(claim.token, None)
        self._active.pop(claim.token, None)
        self._taken -= claim.held
        self._admit()

    def _admit(self) -> None:
        for token, claim in list(self._waiting.items()):
            if not self._grant(claim):
                break
            del self._waiting[token]
            self._active[token] = claim
            claim.decided.set()
        if self._taken or self._shared is not None:
            # With every core taken, only outlast's own processes are left, and they mostly sleep.
            self._move_the_rest((self._all - self._taken) or self._all)

    def _grant(self, claim: Claim) -> bool:
        if not claim.wanted:
            return not self._taken or self._taken != self._all
        others = any(each.shares for each in self._active.values())
        count = sum(claim.wanted.values())
        if (cores := choose(self._cores, self._taken, count, shares=claim.shares, others=others)) is None:
            return False
        claim.held = {thread for core in cores for thread in core.threads}
        self._taken |= claim.held
        cpus = iter(sorted(core.threads[0] for core in cores))
        claim.cpus = {part: [next(cpus) for _ in range(own)] for part, own in claim.wanted.items()}
        return True

    def _move_the_rest(self, new: set[int]) -> None:
        old, self._shared = self._shared or self._all, new
        for _ in range(_WALKS if new != old else 0):
            moved = False
            for thread, own in self._threads():
                with contextlib.suppress(OSError):  # it has ended, or is another user's
                    has = os.sched_getaffinity(thread)
                    # One that has chosen its own cores keeps those of them that are not taken.
                    if not has <= own and (wanted := new if has == old else (has & new) or new) != has:
                        os.sched_setaffinity(thread, wanted)
                        moved = True
            if not moved:
                return

    def _threads(self) -> Iterator[tuple[int, set[int]]]:
        """Each thread of this process and of all below it, with the cores that its command holds."""
        held = {claim.supervisor: claim.held for claim in self._active.values()}
        children = grouped_by(psutil.process_iter(["ppid"]), lambda process: process.info["ppid"])
        found = [(os.getpid(), set[int]())]
        for pid, own in found:  # it grows meanwhile
            found += [(child.pid, held.get(child.pid, own)) for child in children.pop(pid, ())]
            with contextlib.suppress(OSError):
                yield from ((int(task.name), own) for task in Path(f"/proc/{pid}/task").iterdir())
