"""The plan: all the work that has been asked for and has not ended. `run`, `soak` and `bisect` all drive it.

A cell goes to the pipeline once its needs have passed, and is blocked if one of them fails. Waiting takes no slot.
"""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.config.needs import pick
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.work import Work
from outlast._campaign.state import cell_state
from outlast._campaign.state.loading import Loader
from outlast._ledger.campaign.rows import Attempt
from outlast._system import debug_log

Listener = Callable[[Work], object]  # hears that a work has passed, failed or been blocked


@dataclass(eq=False, slots=True)
class _Node:
    """A work or, without one, a group of needs. Groups spare the graph an edge for each pair of cells."""

    work: Work | None = None
    listeners: list[Listener] = field(default_factory=list)
    dependants: list["_Node"] = field(default_factory=list)
    waits_for: int = 0
    is_blocked: bool = False


class Plan:
    def __init__(self, campaign: Campaign, ledger: Ledger, loader: Loader, pipeline: Pipeline) -> None:
        self._campaign, self._ledger, self._loader, self._pipeline = campaign, ledger, loader, pipeline
        self._nodes: dict[str, _Node] = {}  # by fingerprint
        pipeline.on_end = self._ended

    def work(self, cell: Cell, scope: Scope, rank: int) -> Work:
        """A new work, with the state that the ledger has for the cell."""
        return Work(cell, scope, self._loader.load(scope, [cell])[cell], rank=rank)

    def has(self, cell: Cell, scope: Scope) -> bool:
        return scope.fingerprint(cell) in self._nodes

    async def wait_for(self, cell: Cell, scope: Scope) -> None:
        """Wait until the plan no longer has the cell."""
        while node := self._nodes.get(scope.fingerprint(cell)):
            ended = asyncio.Event()
            node.listeners.append(lambda _: ended.set())  # noqa: B023
            await ended.wait()

    def with_missing_needs(self, works: Sequence[Work]) -> list[Work]:
        """These works of one scope, and those of their needs that are neither usable nor in the plan."""
        known, scope = {work.cell: work for work in works}, works[0].scope

        def is_wanted(cell: Cell, needed: bool) -> bool:
            if needed and cell not in known and not self.has(cell, scope):
                need = self.work(cell, scope, works[0].rank)
                if not cell_state.is_usable(self._campaign, cell, need.state):
                    known[cell] = need
            return cell in known

        return [known[cell] for cell in pick(self._campaign.with_needs(list(known)), is_wanted)]

    async def make(
        self, works: Sequence[Work], on_end: Listener | None = None, failed: Collection[Work] = ()
    ) -> None:
        """Add these works, and wait for all of them to end."""
        left, ended = set(works), asyncio.Event()

        def count(work: Work) -> None:
            if on_end:
                on_end(work)
            left.remove(work)
            if not left:
                ended.set()

        self.add(works, count, failed=failed)
        await ended.wait()

    def add(
        self,
        works: Sequence[Work],
        on_end: Listener,
        *,
        running: Mapping[Work, Attempt] = {},
        failed: Collection[Work] = (),
    ) -> None:
        """Add works of one scope. Each of their needs must be usable, among them, or in the plan already.

        Some may be `running` as a dead runner's jobs. Those known to have `failed` only block their dependants.
        """
        earlier = list(self._nodes.values())
        nodes = {work: self._enter(work, on_end) for work in works}
        self._wait_for_users(nodes, earlier)
        groups: dict[Group, _Node] = {}
        log = debug_log.logger("needs")
        for work, node in nodes.items():
            if work.passed:  # it is wanted for its folder, which has gone
                cell_state.forget_passes(work.state)
                self._ledger.save(work.state)
            if work in running or work in failed:
                node.waits_for += 1  # for ever, so that it never starts here
                continue
            for group in work.cell.needs:
                if group not in groups:
                    groups[group] = self._group(group, work.scope)
                if groups[group].waits_for:
                    _link(groups[group], node)
                    if log:
                        log("%s waits for cells of %s", work.cell.id, group.job)
        ready = [work for work, node in nodes.items() if not node.waits_for]
        for work, attempt in running.items():
            self._pipeline.adopt(work, attempt, go_on=True)
        for work in failed:
            self._ended(work)
        self._pipeline.start(ready)

    def adopt(self, work: Work, attempt: Attempt, on_end: Listener | None = None, *, go_on: bool) -> None:
        """Follow a dead runner's job. Unless it is to `go_on`, the work ends when that job does."""
        self._enter(work, on_end)
        self._pipeline.adopt(work, attempt, go_on=go_on)

    def _enter(self, work: Work, on_end: Listener | None) -> _Node:
        work.blocker = None
        node = self._nodes[work.state.fingerprint] = _Node(work, [on_end] if on_end else [])
        return node

    def _group(self, group: Group, scope: Scope) -> _Node:
        node = _Node()
        for cell in group.cells:
            if member := self._nodes.get(scope.fingerprint(cell)):
                _link(member, node)
        return node

    def _wait_for_users(self, new: Mapping[Work, _Node], earlier: Sequence[_Node]) -> None:
        """Keep a cell from being made again while a dependant that was added earlier uses its folder."""
        by_fingerprint = {work.state.fingerprint: node for work, node in new.items()}
        jobs = {work.cell.job for work in new}
        for user in earlier:
            assert user.work
            for fingerprint in user.work.needed_fingerprints(jobs):
                if node := by_fingerprint.get(fingerprint):
                    node.waits_for += 1
                    user.listeners.append(lambda _, node=node: self._pipeline.start(_release(node)))  # type: ignore[misc]

    def _ended(self, work: Work) -> None:
        ended = [self._nodes.pop(work.state.fingerprint)]
        if work.passed:
            self._pipeline.start([each for group in ended[0].dependants for each in _release(group)])
        else:
            for node in ended:  # it grows meanwhile: a chain may be too deep for recursion
                for dependant in node.dependants:
                    if not dependant.is_blocked:
                        self._block(dependant, work)
                        ended.append(dependant)
        for node in ended:
            for listener in node.listeners:
                assert node.work
                listener(node.work)

    def _block(self, node: _Node, blocker: Work) -> None:
        node.is_blocked = True
        if work := node.work:
            work.blocker = blocker
            del self._nodes[work.state.fingerprint]
            self._pipeline.withdraw(work)
            if work.scope.revision and blocker.state.reason:
                self._ledger.note(work)


def _link(first: _Node, then: _Node) -> None:
    first.dependants.append(then)
    then.waits_for += 1


def _release(node: _Node) -> Iterator[Work]:
    """End one of the node's waits, and yield the works that can start because of that."""
    node.waits_for -= 1
    if not node.waits_for and not node.is_blocked:
        if node.work:
            yield node.work
        else:
            for dependant in node.dependants:
                yield from _release(dependant)
