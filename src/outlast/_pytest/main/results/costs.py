"""What supervision cost: replaced workers, the fixtures that they set up again, and memory."""

from collections import Counter
from collections.abc import Hashable

from outlast._pytest.engine.events import AttemptEnded, Events, FailuresConfirmed, WorkerExited, WorkerStarted
from outlast._pytest.ipc.messages import ExitReason
from outlast._system.quantities import counted, format_duration, format_size

_WORTH_TELLING = 10_000_000  # bytes; less is mostly the interpreter's own doing


class Costs:
    def __init__(self, events: Events) -> None:
        self._workers = 0
        self._replaced: Counter[ExitReason] = Counter()
        self._last_exit: dict[int, ExitReason] = {}  # by slot
        self._replacements: set[int] = set()  # by number
        self._replacing = 0.0
        self._confirmed: list[FailuresConfirmed] = []
        self._set_up: set[Hashable] = set()
        self._set_up_again = 0.0
        self._pool_threads, self._pool_seconds = 0, 0.0
        self._most_grown = (_WORTH_TELLING, "")
        events.on(WorkerStarted, self._on_start)
        events.on(WorkerExited, self._on_exit)
        events.on(FailuresConfirmed, self._confirmed.append)
        events.on(AttemptEnded, self._on_attempt)

    def _on_start(self, event: WorkerStarted) -> None:
        self._workers += 1
        if (why := self._last_exit.get(event.slot, ExitReason.FINISHED)) is not ExitReason.FINISHED:
            self._replaced[why] += 1
            self._replacements.add(event.number)

    def _on_exit(self, event: WorkerExited) -> None:
        self._last_exit[event.slot] = event.reason
        if event.last_message:
            threads, seconds = event.last_message.busy_pool
            self._pool_threads = max(self._pool_threads, threads)
            self._pool_seconds += seconds
        if event.number in self._replacements:
            self._replacing += event.overhead

    def _on_attempt(self, event: AttemptEnded) -> None:
        attempt = event.attempt
        if attempt.grown > self._most_grown[0]:
            self._most_grown = (attempt.grown, attempt.test.item.nodeid)
        if attempt.details is None:
            return
        for instance, seconds in attempt.details.fixtures:
            if (attempt.slot, instance) in self._set_up:
                self._set_up_again += seconds
            self._set_up.add((attempt.slot, instance))

    def advice_on_threads(self, jobs: int, cpus: int) -> str | None:
        """What to do, if the workers' OpenMP and BLAS have kept more threads at work than there are CPUs."""
        each = self._pool_threads + 1  # the main thread is one of its pool
        if jobs == 1 or jobs * each <= cpus or self._pool_seconds < 1:
            return None
        return (
            f"threads: {jobs} workers ran up to {each} threads of OpenMP or BLAS each, on {counted(cpus, 'CPU')}; "
            "--outlast-threads auto may be much faster"
        )

    def lines(self) -> list[str]:
        if not self._workers:
            return []
        reasons = ", ".join(f"{count} {why}" for why, count in self._replaced.most_common())
        replaced = f"{self._replaced.total()} replaced ({reasons})" if reasons else "none replaced"
        lines = [f"workers: {self._workers} started, {replaced}"]
        if reasons:
            each = format_duration(self._replacing / self._replaced.total())
            lines.append(
                f"replacements: {format_duration(self._replacing)} spent starting and ending them, {each} each"
            )
        if self._confirmed:
            tests = sum(each.tests for each in self._confirmed)
            seconds = sum(each.seconds for each in self._confirmed)
            lines.append(
                f"second opinions: {format_duration(seconds)} spent trying {counted(tests, 'failure')} again"
            )
        if reasons or self._set_up_again >= 0.01:
            lines.append(f"fixtures: {format_duration(self._set_up_again)} spent setting them up again")
        if self._most_grown[1]:
            lines.append(
                f"peak memory: a worker grew by {format_size(self._most_grown[0])}, in {self._most_grown[1]}"
            )
        return lines
