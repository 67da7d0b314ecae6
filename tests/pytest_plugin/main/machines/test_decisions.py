"""Suspects, clusters and xdist's specifications, with no process."""

import pytest

from outlast._pytest.compat.xdist_specs import read_specs
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.main.machines.suspects import Suspects
from outlast._pytest.main.results.machines import MachineSummary
from outlast._pytest.options import Machine
from outlast._scheduler.model import Outcome, Unit


def held(count, seconds=0.002):
    return [Unit(Test(None, rank, str(rank), 0, 0, seconds=seconds), rank) for rank in range(count)]


def ranks(blocks):
    return [[unit.rank for unit in block] for block in blocks]


def test_suspects_are_those_running_and_those_just_behind_them():
    units, suspects = held(5000), Suspects()
    chosen = ranks(suspects.choose("a", units, {units[3000].payload: 0.1}, 0.001))
    assert chosen[-1] == [3000] and [0] in chosen and [3020] in chosen and [2999] not in chosen
    assert len(chosen) < 120
    assert suspects.culprit([units[3020]]) == (units[3020].payload, ["a"])
    assert suspects.culprit([units[2999]]) is suspects.culprit(units[3020:3022]) is None


def test_a_slow_test_runs_alone_only_after_a_second_loss():
    units, suspects = held(3, seconds=3600), Suspects()
    running = {units[0].payload: 10.0}
    assert suspects.choose("a", units, running, 0) == [] and suspects.culprit(units[:1]) is None
    assert ranks(suspects.choose("b", units, running, 0)) == [[0]]
    assert suspects.culprit(units[:1]) == (units[0].payload, ["a", "b"])
    assert sorted(ranks(suspects.choose("c", units[1:], {}, 0))) == [[1], [2]]


def test_a_group_runs_alone_as_a_whole_and_then_in_parts():
    units, suspects = held(3), Suspects()
    for unit in units:
        unit.group = "g"
    assert ranks(suspects.choose("a", units, {}, 0)) == [[0, 1, 2]]
    assert suspects.culprit(units[1:]) is None
    assert ranks(suspects.choose("b", units[1:], {}, 0)) == [[2], [1]]


@pytest.mark.parametrize(
    ("counts", "clusters"),
    [
        ([(12, 12), (0, 12)], True),
        ([(20, 20), (0, 4)], True),
        ([(30, 5000), *[(1, 5000)] * 20], True),
        ([(3, 12), (0, 12)], False),
        ([(2, 2), (0, 1000)], False),
        ([(50, 900), (4, 100)], False),
        ([(10, 10)], False),
    ],
)
def test_failures_cluster_only_where_chance_is_a_poor_explanation(counts, clusters):
    events = ev.Events()
    summary = MachineSummary(events)
    for number, (failed, ran) in enumerate(counts):
        for outcome, times in ((Outcome.FAILED, failed), (Outcome.PASSED, ran - failed)):
            event = ev.AttemptEnded(Attempt(None, outcome, [], 0, 0, 0, 0, 0, machine=f"n{number}"), True)
            for _ in range(times):
                events.emit(event)
    assert [line.partition(":")[0] for line in summary.warnings()] == ["failures cluster on n0"] * clusters


def test_xdists_specifications_become_machines():
    assert read_specs(["3*popen", "popen//id=x"]) == ([], 4)
    specs = ["2*ssh=-p 2 a//python=py//chdir=d//env:X=1=2", "ssh=b", "ssh=b//id=2", "popen", "0*ssh=c"]
    assert read_specs(specs)[0] == [
        Machine("ssh", ("-p", "2", "a"), 2, "py", "d", (("X", "1=2"),)),
        Machine("ssh", ("b",), 2),
        Machine("remote", (), 1),
    ]
    for spec in ("socket=127.0.0.1:1", "popen//via=x", "ssh=", "", "ssh='"):
        with pytest.raises(pytest.UsageError, match="does not work with --outlast"):
            read_specs([spec])
