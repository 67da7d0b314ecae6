"""The repeats of one set may pass on different rungs, whose values are never pooled."""

import json

import pytest

from outlast._campaign.config.job import Job
from outlast._campaign.config.metrics import Metric
from outlast._campaign.state import cell_state
from outlast._ledger.campaign.rows import Attempt, CellState


def count(state, runs):
    """Count a pass for each rung and its values. Returns the last attempt."""
    for repeat, (rung, values) in enumerate(runs, 1):
        attempt = Attempt(repeat, "a", "", "", "", 1, None, False, "run", repeat, rung, "local", 0)
        attempt.outcome, attempt.metrics = "passed", json.dumps(values)
        cell_state.count_pass(state, attempt)
    return attempt


@pytest.mark.parametrize(
    ("judge", "runs", "reason"),
    [
        # Pooled, the median would be 90, which passes.
        ("median", [(1, 90), (1, 110), (1, 120), (2, 1), (2, 2)], "has the median 110"),
        ("median", [(1, 80), (1, 90), (1, 110), (2, 500), (2, 500)], None),
        ("each", [(1, 80), (2, 110), (1, 90)], "1 of 3 repeats"),
    ],
)
def test_a_median_is_of_one_rung_and_a_bound_on_each_repeat_holds_on_any(judge, runs, reason):
    job, state = Job(run="true", metrics={"ms": Metric(max=100, judge=judge)}), CellState("", "a", "")
    last = count(state, [(rung, {"ms": value}) for rung, value in runs])
    assert cell_state.judge_bounds(job, state, last, whole=True) == bool(reason)
    assert reason in last.reason if reason else last.reason is None


def test_precision_counts_only_the_usual_rungs_samples():
    job, state = Job(run="true", metrics={"ms": Metric()}, precision=0.02), CellState("", "a", "")
    count(state, [(2, {"ms": 1})] * 3 + [(1, {"ms": 100})] * 6)
    assert [cell_state.is_whole(job, state, repeats) for repeats in (8, 9)] == [False, True]
    count(state, [(2, {"ms": 100})] * 4 + [(1, {"ms": 100})] * 5)  # the next turn of soak
    assert not cell_state.is_whole(job, state, 9)


def test_a_key_that_some_repeats_lack_stays_with_its_own_rung():
    state = CellState("", "a", "")
    count(state, [(2, {"t:small": 1}), (1, {"t:small": 5, "t:big": 50}), (1, {"t:small": 6, "t:big": 60})])
    assert cell_state.samples_of(state) == {"t:small": [5, 6], "t:big": [50, 60]}
    cell_state.keep_repeats(state, 1)
    assert cell_state.samples_of(state) == {"t:small": [1]}
