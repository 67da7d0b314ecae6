"""The live workers: starting them, hearing from them, timing them out and ending them."""

import contextlib
import os
import shutil
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import psutil

from outlast._pytest.ending.journal import ending_folder
from outlast._pytest.engine.events import Events, Notice, ProcessLeaked
from outlast._pytest.engine.interrupts import Interrupts
from outlast._pytest.engine.model import Attempt
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.engine.workers import leaks
from outlast._pytest.engine.workers.deadlines import Deadlines
from outlast._pytest.engine.workers.fork_client import ForkClient, ForkServerDied
from outlast._pytest.engine.workers.memory_watch import MemoryWatch
from outlast._pytest.engine.workers.mpi_job import MpiJob
from outlast._pytest.engine.workers.proxy import State, WorkerProxy
from outlast._pytest.engine.workers.servers import Servers
from outlast._pytest.engine.workers.stalls import CURE, Stall
from outlast._pytest.fork_server.preloaded import Preload
from outlast._pytest.fork_server.server import Workers
from outlast._pytest.ipc import channel, pickling
from outlast._pytest.ipc.channel import MainEnd
from outlast._pytest.ipc.messages import (
    Exited,
    ExitReason,
    Forked,
    Preloaded,
    QueueEmpty,
    StopKind,
    StopRequest,
    WorkerSpec,
)
from outlast._pytest.ipc.orphans import PatientTermination
from outlast._pytest.ipc.scratch import CALL_SINCE, FAILURES, PID, SINCE, Scratch
from outlast._system import oom, processes
from outlast._system.evidence import Evidence
from outlast._system.processes import GRACE
from outlast._system.quantities import format_duration
from outlast._system.unpatched import readable

_ROUND = 0.1  # the longest that a result waits to be shown, or a timeout to be noticed
_LEAST_TIME_TO_DUMP = 0.02
_SPARE_DESCRIPTORS = 6  # for the ledger, a new fork server and reading /proc


class Gone(NamedTuple):
    reason: ExitReason
    attempt: Attempt | None  # that its end cut short
    errors: list[str]


class WorkerPool:
    def __init__(
        self,
        suite: CollectedSuite,
        deadlines: Deadlines,
        scratch: Scratch,
        prepare: Callable[[], Workers],
        interrupts: Interrupts,
        events: Events,
        *,
        memory: MemoryWatch,
    ) -> None:
        settings = suite.settings
        self.gone: dict[int, WorkerSpec] = {}  # by number
        self.workers: dict[int, WorkerProxy] = {}  # by slot
        self._emit = events.emit
        self.scratch = scratch
        self.spare_slot: int | None = None  # if workers may start before they know who they are
        self.settings, self._interrupts = settings, interrupts
        self._channels: dict[int, MainEnd] = {}
        self._mpi_jobs: dict[WorkerProxy, MpiJob] = {}  # of each rank that a launcher has started
        self._memory = memory
        self._oom_kills = deque([oom.kills()], 2)  # as of the last two seconds
        self._failures = 0
        self._also_wake_on: list[int] = []
        self._epoch = time.time() - time.monotonic()
        self._last_round = self._last_wake = time.monotonic()
        self._deadlines, self._stall = deadlines, Stall(deadlines.first_start)
        # Start-up that asks whether it is in a worker may have more to wait for there than it had here.
        self._may_stall = bool(suite.collection.early_checks.reason_to_spawn())
        self._has_stalled = False
        self.first_start = deadlines.first_start
        self._servers = Servers(prepare, scratch, interrupts, events)
        self._suite_processes = self._servers.suite_processes
        # Should the fork server die, its children come to us.
        self._adopts = processes.adopt_orphans()

    @property
    def _server(self) -> ForkClient:
        return self._servers.current

    def preload(self, preload: Preload) -> Preloaded | None:
        """Switch to a preloading server, before the first worker starts. Returns None if it did not work."""
        return self._servers.preload(preload, self._deadlines.to_start, self._stall)

    def open_channels(self, slots: Sequence[int]) -> None:
        """Open every slot's channel now, so that a lack of file descriptors shows before any test has run."""
        with contextlib.ExitStack() as spares:
            for _ in range(_SPARE_DESCRIPTORS):
                spares.callback(os.close, os.dup(self.scratch.wakeup))
            for slot in slots:
                self._channels[slot] = MainEnd(self.scratch, slot)

    def start(self, spec: WorkerSpec) -> WorkerProxy:
        worker = self._add(spec)
        worker.spec = self._servers.start_worker(spec)
        return worker

    def take_over(self, spare: WorkerProxy, spec: WorkerSpec) -> WorkerProxy:
        """Make a spare into this worker, whether or not it has finished collecting."""
        del self.workers[spare.spec.slot]
        worker = self._add(spec._replace(temp=spare.spec.temp, preloaded=spare.spec.preloaded))
        worker.pid, worker.started_as = spare.pid, spare.started_as
        with contextlib.suppress(OSError):
            spare.channel.path("start").rename(worker.channel.path("start"))
        channel.hand_over(self.scratch, spare.spec, worker.spec)
        spare.quit()  # which only wakes it
        return worker

    def launch(self, launcher: WorkerSpec, ranks: Sequence[WorkerSpec]) -> list[WorkerProxy]:
        """Start an MPI launcher, which starts these workers."""
        workers = list(map(self._add, ranks))
        self.scratch.mpi_job(launcher.number).write_bytes(pickling.pack(list(ranks)))
        job = MpiJob(self._servers.start_worker(launcher), workers, self.scratch)
        self._mpi_jobs |= dict.fromkeys(workers, job)
        return workers

    def _add(self, spec: WorkerSpec) -> WorkerProxy:
        end = self._channels[spec.slot]
        self.scratch.repair()
        end.clear()
        end.row[FAILURES] = self._failures
        worker = self.workers[spec.slot] = WorkerProxy(spec, end, self._epoch)
        return worker

    def run_without_tests(self, spec: WorkerSpec, must_stop: Callable[[], bool]) -> bool:
        """Run a worker that only starts and ends its session, with no other alive.

        Returns whether it got to the end.
        """
        if must_stop():
            return False
        worker = self.start(spec)
        worker.quit()
        while self.workers:
            for _ in self.poll():
                pass
            if must_stop():
                self.interrupt(at_once=True)
        return worker.exiting is not None

    def forget(self, spec: WorkerSpec) -> None:
        """Drop what a forked experiment has left, which the session's end does not need. There may be millions."""
        del self.gone[spec.number]
        for folder in filter(None, [ending_folder(self.scratch.folder, spec.number), spec.temp]):
            shutil.rmtree(folder, ignore_errors=True)

    def announce_failures(self, count: int) -> None:
        """Tell the workers how many tests have failed, so that each knows when its own failure reaches --maxfail."""
        if count != self._failures:
            self._failures = count
            for worker in self.workers.values():
                worker.channel.row[FAILURES] = count

    def wake_on(self, descriptor: int | None) -> None:
        """Have `poll` wait no longer once this can be read."""
        self._also_wake_on = [] if descriptor is None else [descriptor]

    def poll(self) -> Iterator[tuple[WorkerProxy, Attempt | QueueEmpty | StopRequest | Gone]]:
        """Wait a moment, then yield what has happened."""
        hurried = any(worker.terminate_at for worker in self.workers.values())
        wakeup, seconds = self.scratch.wakeup, 0.01 if hurried else min(_ROUND, self._memory.look_every)
        for descriptor in readable([wakeup, self._server.socket.fileno(), *self._also_wake_on], seconds):
            if descriptor == wakeup:
                channel.drain(wakeup)
            elif descriptor not in self._also_wake_on:
                self._hear_server()
        now = time.monotonic()
        if self._interrupts.take_resumed():
            # Ctrl-Z stops the clocks of the tests too.
            for worker in self.workers.values():
                for field in (SINCE, CALL_SINCE):
                    if worker.channel.row[field]:  # or else that clock has not started
                        worker.channel.row[field] += now - self._last_round
                worker.last_heard = now
        self._last_round = now
        if now - self._last_wake > 1:
            self._last_wake = now
            self._server.wake()
            self._oom_kills.append(oom.kills())
        for job in set(self._mpi_jobs.values()):
            job.look()
        yield from self._watch_starts()
        for worker in list(self.workers.values()):
            for event in worker.receive():
                yield worker, event
        for worker, grown in self._memory.look(self.workers.values()):
            self.abort(worker, ExitReason.MEMORY, grown)
        for worker in list(self.workers.values()):
            if self._watch(worker, now) and self._leave_mpi_job(worker):
                self._name_oom_kill(worker)
                del self.workers[worker.spec.slot]
                self.gone[worker.spec.number] = worker.spec
                stopped = worker.state is State.INTERRUPTED or bool(self._interrupts.received)
                errors = worker.errors(next(iter(self.settings.runner_prefix), None))
                yield worker, Gone(worker.exit_reason, worker.cut_short(stopped), errors)

    def _leave_mpi_job(self, worker: WorkerProxy) -> bool:
        """Returns whether a worker that has ended may count as gone. A job's last rank waits for its launcher."""
        if job := self._mpi_jobs.get(worker):
            if sum(each in self._mpi_jobs for each in job.workers) == 1 and not job.finish():
                return False
            del self._mpi_jobs[worker]
        return True

    def _name_oom_kill(self, worker: WorkerProxy) -> None:
        exit = worker.exit
        is_unexplained = exit and exit.code == -signal.SIGKILL and not (exit.error or worker.aborted)
        if exit and is_unexplained and oom.kills() > self._oom_kills[0]:
            worker.exit = exit._replace(error=f"killed by {oom.KILLER}")

    def _watch_starts(self) -> Iterator[tuple[WorkerProxy, StopRequest]]:
        workers = list(self.workers.values())
        # Ranks may wait for each other as they start, and their launcher in a queue.
        has_ranks = any(worker.spec.rank for worker in workers)
        if self._has_stalled or has_ranks or not workers or not all(worker.collecting for worker in workers):
            self._stall.reset()
        elif self._stall.is_stalled(self._server.pid):
            self._has_stalled = True
            words = f"no worker's start has made progress for {format_duration(int(self._stall.patience))}. {CURE}"
            if self._may_stall:
                self._emit(Notice(words))
                return
            yield min(workers, key=lambda worker: worker.spec.slot), StopRequest(StopKind.NO_WORKER, words)
            self.interrupt(at_once=False)

    def _hear_server(self) -> None:
        by_number: dict[int, WorkerProxy | MpiJob] = {}
        for worker in self.workers.values():
            job = self._mpi_jobs.get(worker)
            by_number[job.spec.number if job else worker.started_as] = job or worker
        try:
            for message in self._server.receive():
                if isinstance(message, Forked) and message.number in by_number:
                    by_number[message.number].pid = message.pid
                elif isinstance(message, Exited) and message.number in by_number:
                    self._note_exit(by_number[message.number], message)
        except ForkServerDied:
            self._server.close()
            leaks.end_adopted(self._suite_processes)
            for child in by_number.values():
                lost = Exited(0, -signal.SIGKILL, "SIGKILL, when the fork server that forked it was killed")
                child.exit = child.exit or lost
            self._servers.replace()

    def _note_exit(self, worker: WorkerProxy | MpiJob, exit: Exited) -> None:
        if isinstance(worker, MpiJob):
            worker.exit = exit
            return
        if worker.channel.row[PID]:
            self._servers.note_start()
        elif (
            worker.spec.preloaded
            and not worker.was_ended_for_another
            and self._servers.give_up_preloading(worker.spec)
            and not worker.terminate_at
        ):
            worker.spec, worker.pid = self._servers.start_worker(worker.spec), None  # its queue is untouched
            worker.started_as = worker.spec.number
            return
        worker.note_exit(exit)

    # Ending workers

    def abort(
        self, worker: WorkerProxy, reason: ExitReason, amount: float = 0, with_evidence: bool = False
    ) -> None:
        """Dump a worker's stacks, and then end it with all that it has started. `amount` is as its proxy takes it."""
        worker.abort(reason, amount)
        if with_evidence:
            worker.evidence = Evidence(self._tree(worker))
        self._signal(worker, channel.DUMP_STACKS)
        is_urgent = reason is ExitReason.MEMORY or worker.exiting
        worker.terminate_at = time.monotonic() + (_LEAST_TIME_TO_DUMP if is_urgent else channel.TIME_TO_DUMP)

    def _watch(self, worker: WorkerProxy, now: float) -> bool:
        """Time a worker out and end it as needed. Returns whether it is gone, along with all that must go with it."""
        if worker.exit and worker.exiting and not worker.aborted:
            return True
        if not (worker.exit or worker.terminate_at) and (limit := self._deadlines.exceeded(worker, now)):
            self.abort(worker, ExitReason.TIMEOUT, limit, with_evidence=True)
        if worker.evidence:
            if not (worker.evidence.poll() or worker.state is State.INTERRUPTED):
                return False
            with contextlib.suppress(OSError):
                worker.channel.path("evidence").write_text(worker.evidence.text(), "utf-8")
            worker.evidence = None
        if not worker.termination:
            if not worker.exit and (not worker.terminate_at or now < worker.terminate_at):
                return False
            is_growing = worker.aborted and worker.aborted.reason is ExitReason.MEMORY
            self._terminate(worker, 0 if is_growing else GRACE)
        assert worker.termination
        if worker.termination.poll():
            worker.termination = None  # or, if it has not exited, we have yet to hear its pid
        elif worker.termination.given_up:
            # Stuck in a driver, most likely. The run's end names what is still there.
            worker.exit = worker.exit or Exited(0, -signal.SIGKILL)
            return True
        return bool(worker.exit and not worker.termination)

    def _terminate(self, worker: WorkerProxy, grace: float) -> None:
        worker.terminate_at = time.monotonic()

        def name_leak(process: psutil.Process) -> None:
            self._emit(ProcessLeaked(f"ended {leaks.describe(process)}"))

        worker.termination = PatientTermination(
            lambda: self._tree(worker),
            grace,
            {worker.pid, int(worker.channel.row[PID])},
            name_leak if worker.exit and not (worker.exit.error and worker.spec.rank) else None,
        )

    def _tree(self, worker: WorkerProxy) -> list[psutil.Process]:
        others = {other.pid for other in self.workers.values() if other is not worker}
        others |= {job.pid for job in self._mpi_jobs.values()}
        own = None if worker.exit else worker.pid
        if self.settings.strays == "keep" and not worker.aborted and worker.exit:
            return []
        launched = processes.with_descendants(self._launched(worker))
        test = worker.aborted.test if worker.aborted and self.settings.strays == "keep" else None
        return launched + leaks.of_worker(
            self._server.pid, own, others, worker.channel.path(""), worker.spec, test
        )

    def _launched(self, worker: WorkerProxy) -> list[psutil.Process]:
        return self._mpi_jobs[worker].process_of(worker) if worker in self._mpi_jobs else []

    def _signal(self, worker: WorkerProxy, number: int) -> None:
        """Signal a worker's interpreter, which under a wrapper is not the process that we started."""
        if worker.exit or not (pid := worker.channel.row[PID]):
            return
        # The status row is in the worker's memory, where a stray write can leave any number.
        ours = self._launched(worker) or processes.descendants(self._server.pid)
        processes.send((each for each in ours if each.pid == pid), number)

    def interrupt(self, at_once: bool) -> None:
        """Give the workers a moment to tear down, as plain pytest does after Ctrl-C; or none."""
        for worker in self.workers.values():
            worker.forbid_new_tests()
            worker.state = State.INTERRUPTED
            if at_once and worker.termination:
                worker.termination.hurry()
            elif at_once:
                self._terminate(worker, grace=0)
            elif not worker.terminate_at:
                self._signal(worker, channel.INTERRUPT)
                has_started = bool(worker.channel.row[PID])
                worker.terminate_at = time.monotonic() + (GRACE if has_started else 0)

    def _look_for_leaks(self) -> list[psutil.Process]:
        return leaks.left(self._server.pid, None if self._adopts else self.scratch.folder)

    def end_leaked_processes(self) -> None:
        """End whatever is below the fork server. With no worker alive, all of that has been leaked."""
        if self.settings.strays == "end":
            for line in leaks.end_all(
                self._look_for_leaks, 0 if len(self._interrupts.received) > 1 else GRACE
            ):
                self._emit(ProcessLeaked(line))

    def close(self) -> None:
        try:
            if self.workers:  # only after an error of our own
                processes.end(lambda: processes.descendants(self._server.pid), grace=1)
            elif self.settings.strays == "keep":
                for process in leaks.find(self._look_for_leaks):
                    self._emit(ProcessLeaked(f"kept {leaks.describe(process)}"))
            else:
                self.end_leaked_processes()
            # Killed since the last round, it would have left its children to us.
            if not processes.is_alive(self._server.process):
                leaks.end_adopted(self._suite_processes)
        finally:
            processes.adopt_orphans(False)
            self._servers.close()
