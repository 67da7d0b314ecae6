"""Stand-ins for what lies below the controller: an executor, and the processes below the local one."""

from collections import deque

from outlast._pytest.engine.model import Attempt
from outlast._pytest.engine.workers.pool import Gone
from outlast._pytest.engine.workers.proxy import State, WorkerProxy
from outlast._pytest.ipc import channel
from outlast._pytest.ipc.messages import Exited, ExitReason, QueueEmpty, Recycling, WorkerExiting, WorkerSpec
from outlast._pytest.ipc.scratch import INDEX, PHASE, SAMPLED, STOPPED, Phase
from outlast._scheduler.model import Outcome, Released


class FakeExecutor:
    """Runs one test for each poll. `script` gives each test's attempts in turn: an outcome, or its fields."""

    def __init__(self, script):
        self.script = {key: deque(attempts) for key, attempts in script.items()}
        self.leases, self.stops = {}, []

    @property
    def busy(self):
        return bool(self.leases)

    def start(self, lease):
        self.leases[lease] = deque(lease.units)

    def recall(self, lease, everything):
        pass

    def stop(self, how):
        self.stops.append(how)

    def running(self):
        return []

    def poll(self):
        lease, units = next(iter(self.leases.items()))
        if self.stops or not units:
            yield Released(lease, list(self.leases.pop(lease)))
            return
        test = units.popleft().payload
        fields = self.script[test.key].popleft()
        fields = {"outcome": fields} if isinstance(fields, Outcome) else fields
        place = {"slot": lease.slot, "worker": 1, "place": 0, "started": 0, "seconds": 0}
        yield Attempt(test, **{"reports": []} | place | fields)


class FakeWorker:
    """Both a worker process, which goes a step at a time as the real one does, and its channel."""

    def __init__(self, spec, tests, random):
        self.spec, self.tests, self.random = spec, tests, random
        self.row = [0] * SAMPLED
        self.row[INDEX] = -1
        self.queue, self.sent = deque(), []
        self.test = None  # from its set-up to the end of its teardown
        self.ran = []
        self.exited = False
        self.steps = self._live()

    def put(self, entries):
        self.queue.extend(entries)

    def take_back(self):
        count = len(self.queue)
        self.queue.clear()
        return count

    def receive(self):
        sent, self.sent = self.sent, []
        return sent

    def _take(self, ask):
        if ask and not self.queue:
            self.sent.append(QueueEmpty())
        while not self.queue:
            yield
        return self.queue.popleft()

    def _live(self):
        entry = yield from self._take(ask=False)
        while entry != channel.QUIT and not self.row[STOPPED]:
            self.row[INDEX], self.row[PHASE] = entry, Phase.CALL
            self.test = self.tests[entry]
            self.ran.append(self.test)
            yield
            failed = self.random.random() < 0.1
            recycled = failed or self.random.random() < 0.05
            entry = channel.QUIT if recycled else (yield from self._take(ask=True))
            yield
            self.sent.append(([], failed, 0, 0, 0, 0, None, None))
            self.test = None
            yield
        self.sent.append(WorkerExiting(ExitReason.FINISHED, [], {}, {}))
        yield
        self.exited = True


class FakePool:
    """Each poll lets some workers take a step or crash, and calls `check` after each step."""

    def __init__(self, tests, random, check):
        self.tests, self.random, self.check = tests, random, check
        self.workers = {}
        self.polls = 0

    def start(self, spec):
        assert spec.slot not in self.workers
        worker = self.workers[spec.slot] = WorkerProxy(spec, FakeWorker(spec, self.tests, self.random), 0)
        worker.last_words = str
        return worker

    def end_leaked_processes(self):
        assert not self.workers

    def interrupt(self, at_once):
        for worker in self.workers.values():
            worker.forbid_new_tests()
            worker.state = State.INTERRUPTED
            worker.channel.exited |= at_once

    def poll(self):
        self.polls += 1
        assert self.polls < 100_000, "the run hangs"
        for worker in list(self.workers.values()):
            process = worker.channel
            self._let_workers_run()
            for event in worker.receive():
                yield worker, event
                self._let_workers_run()
            if process.exited and not process.sent:
                del self.workers[worker.spec.slot]
                worker.exit, attempt = Exited(0, 0), None
                if test := worker.in_flight:
                    worker.queue.popleft()
                    outcome = Outcome.CANCELLED if worker.state is State.INTERRUPTED else Outcome.LOST
                    attempt = Attempt(test, outcome, [], worker.spec.slot, worker.spec.number, 0, 0, 0)
                yield worker, Gone(worker.exit_reason, attempt, [])

    def _let_workers_run(self):
        for process in [worker.channel for worker in self.workers.values()]:
            while not process.exited and self.random.random() < 0.6:
                if process.ran and self.random.random() < 0.01:
                    process.exited = True
                else:
                    next(process.steps, None)
                self.check()


def spec_for(number, lease):
    return WorkerSpec(number, lease.slot, Recycling("failure"), 0, None, {}, {}, [], run_began=0)
