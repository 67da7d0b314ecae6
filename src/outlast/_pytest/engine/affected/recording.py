"""Making records from what workers have used, once the last of them has gone."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outlast._pytest.engine import events as ev
from outlast._pytest.engine.affected import results
from outlast._pytest.engine.affected.native_reads import LOST, Opened
from outlast._pytest.engine.affected.records import Inputs, Record, Resolver, StartUp
from outlast._pytest.engine.affected.witness import CannotTell, Witness
from outlast._pytest.engine.model import Test
from outlast._pytest.inputs import states
from outlast._pytest.inputs.digests import Digests
from outlast._pytest.inputs.file_uses import logs
from outlast._pytest.ipc.messages import Observed, Trace
from outlast._scheduler.model import Outcome
from outlast._system.unpatched import real

_SHARED_FIXTURES = -2  # their window, among those of the workers


@dataclass
class _Worker:
    since: int  # by the clock of files
    passes: dict[int, results.Saved] = field(default_factory=dict)  # by the test's index
    opened: Opened = field(default_factory=dict)
    trace: Trace | None = None

    @property
    def parts(self) -> list[Observed]:
        if self.trace is None:
            return []
        return [self.trace.start, *(stretch.observed for stretch in self.trace.stretches), self.trace.end]

    @property
    def may_have_had_children(self) -> bool:
        return self.trace is None or any(part.children for part in self.parts)


class Recording:
    def __init__(
        self, witness: Witness, start_up: StartUp, digests: Digests, tests: Sequence[Test], events: ev.Events
    ) -> None:
        self._witness, self._start_up, self._digests, self._tests = witness, start_up, digests, tests
        self._project, self._native_reads = witness.project, witness.native_reads
        self._resolver = Resolver(self._project, digests, witness.variables)
        self._workers: dict[int, _Worker] = {}
        self._shared: tuple[Observed, Opened] | None = None
        self._shared_peer: str | None = None
        self._written = {*witness.written, *logs()}
        self.obstacle: str | None = None  # to recording anything
        witness.observer.forget_opens()
        self._native_reads.forget()
        self._native_reads.open_window(_SHARED_FIXTURES)
        self._began = self._last_round = self._this_round = real.file_clock()
        events.on(ev.WorkerStarted, self._on_start)
        events.on(ev.WorkerExited, self._on_exit)
        events.on(ev.AttemptEnded, self._on_attempt)
        events.on(ev.Tick, self._on_tick)
        events.on(ev.ErrorOutsideTests, self._on_error)
        events.on(ev.ResultsGathered, self._on_gathered)

    def _on_tick(self, _: ev.Tick) -> None:
        self._last_round, self._this_round = self._this_round, real.file_clock()
        self._native_reads.next_round()

    def _on_start(self, event: ev.WorkerStarted) -> None:
        if self._shared is None:
            self._shared = self._witness.observer.take(), self._native_reads.close_window(_SHARED_FIXTURES)
            self._shared_peer = self._witness.observer.take_connection()
        self._workers[event.number] = _Worker(self._last_round)
        self._native_reads.open_window(event.number)

    def _on_exit(self, event: ev.WorkerExited) -> None:
        if worker := self._workers.get(event.number):
            worker.opened = self._native_reads.close_window(event.number)
            worker.trace = event.last_message and event.last_message.trace

    def _on_attempt(self, event: ev.AttemptEnded) -> None:
        attempt = event.attempt
        if attempt.details and attempt.details.errors:
            self.obstacle = "the run had an error that belongs to no test"
        is_for_a_plugin = attempt.details and attempt.details.plugin_data
        worker = self._workers.get(attempt.worker)
        if worker and attempt.outcome is Outcome.PASSED and attempt.number == 1 and not is_for_a_plugin:
            worker.passes[attempt.test.index] = results.save(attempt, self._project.root)

    def _on_error(self, _: ev.ErrorOutsideTests) -> None:
        """Any test may be its cause, and without them the next run would pass."""
        self.obstacle = "the run had an error that belongs to no test"

    def _on_gathered(self, event: ev.ResultsGathered) -> None:
        self.obstacle = f"{self._project.name(event.path)} is saved from what all tests have gathered"

    def outputs(self) -> set[str]:
        """The names of the files and folders that Python code has written. Call it once, before `records`."""
        parts = [part for worker in self._workers.values() for part in worker.parts]
        parts += [*(self._shared or ())[:1], self._witness.observer.take()]
        for part in parts:
            self._native_reads.explain(part.opens)
            self._written.update(part.written)
        return set(map(self._project.name, self._written))

    def records(self) -> Iterator[tuple[str, Record]]:
        """Each stretch's file and record."""
        self._opened_by_children = {
            path
            for worker in self._workers.values()
            if worker.may_have_had_children
            for path in worker.opened
        }
        if self.obstacle:
            return
        stretches = [
            (worker, stretch, found)
            for worker in self._workers.values()
            if worker.trace
            for stretch, found in zip(
                worker.trace.stretches, self._inputs_by_stretch(worker, worker.trace), strict=True
            )
        ]
        ranks: dict[int, list[Inputs | str]] = defaultdict(list)  # by test
        for _, stretch, found in stretches:
            if self._tests[stretch.tests[0]].ranks:
                ranks[stretch.tests[0]].append(found)
        for worker, stretch, found in stretches:
            tests = [self._tests[index] for index in stretch.tests]
            if tests[0].ranks:
                found = _of_all_ranks(ranks[tests[0].index], tests[0].ranks)
            record = _record([test for test in tests if not test.always], found, worker.passes)
            if record.results or record.obstacles:
                yield file_of(tests[0]), record

    def _inputs_by_stretch(self, worker: _Worker, trace: Trace) -> list[Inputs | str]:
        """For each stretch, all that its process had used by its end, or else why that is not known."""
        assert self._shared is not None
        modules = self._witness.modules | self._shared[0].modules
        for part in worker.parts:
            modules |= part.modules
        # A wide fixture is torn down after other files' tests than those that use it.
        common = max(
            (end for end, each in enumerate(trace.stretches, 1) if each.serves_earlier_ones), default=0
        )
        pending = [self._shared[0], trace.end, *(each.observed for each in trace.stretches[:common])]
        others = functools.cache(functools.partial(self._inputs_of_others, worker))
        found: list[Inputs | str] = []
        try:
            with self._witness.telling_changes():
                if self._shared_peer:
                    raise CannotTell(f"a shared fixture {self._shared_peer}")
                inputs = self._inputs(trace.start, modules).beyond(self._start_up.inputs)
                has_children = self._witness.has_a_server
                for stretch in trace.stretches:
                    for index, peer in stretch.peers.items():
                        if not self._tests[index].always:
                            raise CannotTell(f"{self._tests[index].item.name} {peer}")
                    for part in [*pending, stretch.observed]:
                        inputs |= self._inputs(part, modules)
                        has_children |= part.children
                    pending = []
                    inputs |= self._declared([self._tests[index] for index in stretch.tests], modules)
                    found.append(inputs | others(has_children))
        except CannotTell as why:
            found += [str(why)] * (len(trace.stretches) - len(found))
        return found

    def _inputs(self, observed: Observed, modules: dict[str, int]) -> Inputs:
        if observed.obstacle:
            raise CannotTell(observed.obstacle)
        return self._resolver.inputs(observed, modules)

    def _declared(self, tests: Sequence[Test], modules: dict[str, int]) -> Inputs:
        """The tests' own file, and what their markers name."""
        own, began = str(tests[0].item.path), self._witness.observer.began
        observed = Observed(modules={own: modules[own]}) if own in modules else Observed(read={own: began})
        for pattern in {pattern for test in tests for pattern in test.inputs}:
            if pattern.startswith("$"):
                observed.variables.append(pattern[1:])
            else:
                self._add_matches(pattern, observed)
        return self._resolver.inputs(observed, modules)

    def _add_matches(self, pattern: str, observed: Observed) -> None:
        """Add the files that match, all that is in the folders that do, and the folders where a match can appear."""
        whole = Path(self._project.root, pattern)
        parts = whole.parts[1:]
        fixed = next((place for place, part in enumerate(parts) if set(part) & set("*?[")), len(parts))
        top = Path("/", *parts[:fixed])
        found = [top, *top.glob("/".join(parts[fixed:]))] if parts[fixed:] else [top]
        matches = found[1:] if parts[fixed:] else found
        found += [each for match in matches if match.is_dir() for each in match.rglob("*")]
        found += [
            each for depth in range(fixed + 1, len(parts)) for each in top.glob("/".join(parts[fixed:depth]))
        ]
        for path in map(str, found):
            if not self._project.is_ignored(path):
                if Path(path).is_file():
                    observed.read[path] = self._witness.observer.began
                else:
                    observed.answers[states.LISTING, path] = states.answer(
                        self._project, states.LISTING, path
                    )

    def _inputs_of_others(self, worker: _Worker, has_children: bool) -> Inputs:
        """What native code and children may have used, in this worker's lifetime or for the shared fixtures."""
        assert self._shared is not None
        shared = self._native_reads.unexplained(self._shared[1], self._shared[0].children)
        opened = self._native_reads.unexplained(worker.opened, has_children)
        if self._witness.has_a_server or self._shared[0].children:
            # A process that serves all workers may remember what it has read for any of them.
            for each in self._workers.values():
                shared |= self._native_reads.unexplained(each.opened, has_children=True)
        if not has_children:
            # A file that changes while another worker's child has it open is that child's output.
            for path in (opened.keys() & self._opened_by_children) - {LOST}:
                if not real.access(path, 0) or real.stat(path).st_ctime_ns > self._began:
                    del opened[path]
        inputs = self._witness.inputs_of_others(opened, self._digests, worker.since, self._written)
        inputs |= self._witness.inputs_of_others(shared, self._digests, self._began, self._written)
        return inputs | self._witness.inputs_of_children() if has_children else inputs


def file_of(test: Test) -> str:
    return test.key.partition("::")[0]


def _of_all_ranks(found: Sequence[Inputs | str], ranks: int) -> Inputs | str:
    whole = Inputs()
    for each in found:
        if isinstance(each, str):
            return each
        whole |= each
    return whole if len(found) >= ranks else "one of its ranks did not say what it had used"


def _record(tests: Sequence[Test], found: Inputs | str, passes: Mapping[int, results.Saved]) -> Record:
    passed = [test for test in tests if test.index in passes]
    # A failure may show again only after the tests that came before it.
    if failed := next((test for test in tests if test.index not in passes), None):
        found = f"it ran together with {failed.item.name}, which has to run again"
    if isinstance(found, str):
        return Record(Inputs(), {}, {test.key: found for test in passed})
    return Record(found, {test.key: passes[test.index] for test in passed}, {})
