"""The controller's decisions, with no process and no clock."""

import itertools
import random
from collections import Counter

import pytest

from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Test
from outlast._pytest.engine.schedule.controller import Controller
from outlast._pytest.engine.schedule.executor import Stop
from outlast._pytest.engine.workers.executor import LocalExecutor, Policy
from outlast._pytest.ipc.messages import Details
from outlast._scheduler.lanes import Lane
from outlast._scheduler.model import Outcome, Pool, Unit
from outlast._scheduler.scheduler import Stalled
from pytest_plugin.engine.schedule.fakes import FakeExecutor, FakePool, spec_for

PASSED, FAILED, LOST = Outcome.PASSED, Outcome.FAILED, Outcome.LOST
SKIPPED = {"outcome": PASSED, "reports": [{"outcome": "skipped"}]}


def play(script, retries=0, must_stop=lambda story: Stop.NONE, executor=FakeExecutor, **options):
    """Returns the executor, and the story of the run: "a1" for a's first attempt, "!" if final, "a" once settled."""
    story, events, executor = [], ev.Events(), executor(script)
    events.on(ev.AttemptEnded, lambda e: story.append(f"{e.attempt.test}{e.attempt.number}{'!' * e.final}"))
    events.on(ev.TestSettled, lambda e: story.append(e.test.key))
    units = [
        Unit(Test(None, rank, key, 0, retries), rank, retries=retries) for rank, key in enumerate(script)
    ]
    Controller(executor, Pool(1), events.emit, lambda: must_stop(story), **options).run(units)
    return executor, " ".join(story)


@pytest.mark.parametrize(
    ("attempts", "options", "story"),
    [
        ([FAILED, LOST, PASSED], {}, "a1 b1! b a2 a3! a"),
        ([FAILED, FAILED, FAILED], {}, "a1 b1! b a2 a3! a"),
        ([FAILED, PASSED], {"retry_at_once": True}, "a1 a2! a b1! b"),
        ([FAILED, FAILED], {"retries_in_all": 1}, "a1 b1! b a2! a"),
        ([FAILED, SKIPPED, PASSED], {}, "a1 b1! b a2 a3! a"),
        ([SKIPPED], {}, "a1! a b1! b"),
        ([{"outcome": FAILED, "details": Details(retryable=False)}], {}, "a1! a b1! b"),
        ([Outcome.CANCELLED], {}, "a1 a b1! b"),
    ],
)
def test_which_attempt_is_final(attempts, options, story):
    assert play({"a": attempts, "b": [PASSED]}, retries=2, **options)[1] == story


def test_a_stop_settles_a_failure_whose_retry_it_prevents_and_leaves_it_to_be_resumed():
    _, story = play({"a": [FAILED], "b": []}, 1, lambda story: Stop.FINISH if story else Stop.NONE)
    assert story == "a1 a"


def test_a_stop_only_escalates():
    wishes = iter([Stop.NONE, Stop.INTERRUPT, Stop.FINISH, Stop.INTERRUPT])
    executor, _ = play({"a": [PASSED], "b": []}, must_stop=lambda _: next(wishes, Stop.KILL))
    assert executor.stops == [Stop.INTERRUPT, Stop.KILL]


def test_an_executor_that_drops_a_lease_is_an_error_and_no_pass():
    class Forgetful(FakeExecutor):
        def start(self, lease):
            pass

    with pytest.raises(Stalled):
        play({"a": [PASSED]}, executor=Forgetful)


class Simulation:
    """The real controller, scheduler, executor and proxies over fake processes."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.tests = []
        while len(self.tests) < 40:
            size = chance.choice([1, 1, 1, 4])
            shared = {
                "serial": chance.random() < 0.1,
                "group": len(self.tests) if size > 1 else None,
                "needs": {"vram": chance.choice([2, 5, 9])} if chance.random() < 0.3 else {},
            }
            for index in range(len(self.tests), len(self.tests) + size):
                self.tests.append(Test(None, index, f"t{index}", 0, chance.randint(0, 2), **shared))
        slots, longest = chance.randint(1, 4), chance.choice([1, 5, 100])
        self.limits = chance.choice(
            [
                Pool(slots, {"vram": 8}, "", longest),
                Pool(slots, {}, "", longest, "xy", {"x": {"vram": 8}, "y": {"vram": 8}}),
            ]
        )
        self.pool = FakePool(self.tests, chance, self.check)
        self.stop, self.may_stop = Stop.NONE, chance.random() < 0.3
        self.attempts, self.settled, self.finals = Counter(), Counter(), Counter()

    def run(self):
        events, numbers = ev.Events(), itertools.count(1)
        events.on(ev.AttemptEnded, self.ended)
        events.on(ev.TestSettled, lambda event: self.settled.update([event.test]))
        policy = Policy(lambda lease: spec_for(next(numbers), lease), lambda test: test.index, False)
        units = [
            Unit(t, t.index, "", t.needs, t.serial, group=t.group, retries=t.retries) for t in self.tests
        ]
        Controller(
            LocalExecutor(self.pool, policy),
            self.limits,
            events.emit,
            self.must_stop,
            lambda: self.pool.polls % 50 > 45,
            retry_at_once=self.random.random() < 0.3,
        ).run(units)
        assert not self.pool.workers
        assert set(self.settled) == set(self.attempts), "an attempt came to no result"
        if not self.stop:
            assert self.settled == self.finals == Counter(self.tests)

    def must_stop(self):
        self.check()
        if self.may_stop and self.random.random() < 0.005:
            self.stop = Stop(min(self.stop + 1, Stop.KILL))
        return self.stop

    def ended(self, event):
        test = event.attempt.test
        self.attempts[test] += 1
        self.finals[test] += event.final
        assert event.attempt.number == self.attempts[test] <= 1 + test.retries
        assert test not in self.settled

    def check(self):
        assert set(self.settled.values()) <= {1}, "a test has two results"
        alive = [worker.channel for worker in self.pool.workers.values() if not worker.channel.exited]
        running = [process.test for process in alive if process.test]
        assert len(alive) <= self.limits.slots
        assert len(set(running)) == len(running) and not any(test in self.settled for test in running)
        for test in running:
            if self.attempts[test]:
                assert len(alive) == 1, f"a worker is alive beside the retry of {test}"
            if test.serial or test.needs.get("vram", 0) > 8:
                assert running == [test], f"something runs beside {test}"
        # A process keeps the most that it has used, until it exits.
        for device in self.limits.devices or [""]:
            there = [p for p in alive if p.ran and self.limits.device_of(p.spec.slot) == device]
            assert sum(min(max(t.needs.get("vram", 0) for t in p.ran), 8) for p in there) <= 8


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_invariants_hold_after_every_event(first):
    for seed in range(first, first + 100):
        try:
            Simulation(seed).run()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("slots", [1, 3])
def test_a_large_group_is_not_queued_again_for_each_of_its_workers(monkeypatch, slots):
    tests = [
        Test(None, index, f"t{index}", 0, 0, group="g" if index >= 20 else None) for index in range(2020)
    ]
    queued, push, numbers = Counter(), Lane.push, itertools.count(1)
    monkeypatch.setattr(Lane, "push", lambda lane, unit: queued.update([unit.group]) or push(lane, unit))
    events, ended = ev.Events(), []
    events.on(ev.AttemptEnded, lambda event: ended.append(event.attempt))
    policy = Policy(lambda lease: spec_for(next(numbers), lease), lambda test: test.index, False)
    executor = LocalExecutor(FakePool(tests, random.Random(0), bool), policy)
    units = [Unit(test, test.index, group=test.group) for test in tests]
    Controller(executor, Pool(slots, longest_lease=1000), events.emit, lambda: Stop.NONE).run(units)
    assert [attempt.test for attempt in ended if attempt.test.group] == tests[20:]
    assert next(numbers) > 200 and queued["g"] == 2000
