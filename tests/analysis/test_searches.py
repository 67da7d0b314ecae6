"""Bisections and change points, on the simulated machine of `benchmarks/verdicts.py`."""

import asyncio
from collections import Counter

import pytest

from benchmarks.verdicts import Line, Machine, bisection, failure_search, soak, steady
from outlast._analysis.bisection import Inconclusive, bisect
from outlast._analysis.changes import first_step
from outlast._analysis.commit_tests import BoundsTest, MetricTest, RunFailed
from outlast._analysis.failure_search import FailureSearch
from seeds import seeded


@pytest.mark.parametrize(
    ("shift", "bound", "ending"), [(0.1, None, "right"), (0.2, 1.1, "right"), (0, None, "none")]
)
def test_noise_convicts_no_commit(shift, bound, ending):
    async def many():
        return Counter([(await bisection(seed, shift, bound))[0] for seed in range(60)])

    endings = asyncio.run(many())
    assert endings[ending] >= 58 and not endings["wrong"]


@pytest.mark.parametrize(("rate", "most_runs"), [(1, 16), (0.5, 300), (0.2, 700)])
def test_a_failure_is_traced_however_often_it_comes(rate, most_runs):
    async def many():
        return [await failure_search(seed, steady(rate)) for seed in range(40)]

    endings, runs = zip(*asyncio.run(many()), strict=True)
    assert endings.count("right") >= (40 if rate == 1 else 39) and max(runs) <= most_runs


def test_in_any_graph_the_answer_holds_the_first_bad_commit():
    class Graph(Line):
        async def history(self, bad, goods):
            return parents

    async def run(commit):
        if commit in untestable:
            raise RunFailed(commit, "no build", conclusive=False)
        if commit in bad:
            raise RunFailed(commit, "it failed", conclusive=True)

    async def tell(*_):
        pass

    for random in seeded(150):
        parents = {
            str(n): [str(random.randrange(n)) for _ in range(random.randint(1, 2))] for n in range(1, 20)
        }
        parents["20"] = sorted(set(parents) - {each for own in parents.values() for each in own})
        culprit = random.choice(list(parents))
        bad, untestable = {culprit}, set(random.sample(list(parents)[:-1], random.choice([0, 3, 12])))
        for commit, own in parents.items():
            if bad.intersection(own):
                bad.add(commit)
        answer = asyncio.run(FailureSearch(Graph(), run, tell, 1).bisect(["0"], "20", is_doubtful=False))
        assert culprit in answer.candidates and not answer.limit
        assert len(answer.candidates) == 1 or untestable.intersection(answer.candidates)


def search(value, bound=None):
    runs = Counter()

    async def run(commit):
        runs[commit] += 1
        return {"t": value(int(commit), runs[commit])}

    async def tell(*_):
        pass

    def breaches(values):
        return {"t": "slow"} if values["t"] > bound else {}

    test = BoundsTest(run, tell, 1, breaches) if bound else MetricTest(run, tell, "t", 0.05, str)
    return asyncio.run(bisect(Line(), test, "0", "16"))


@pytest.mark.parametrize("bound", [None, 110])
def test_a_bad_spell_at_one_commit_is_found_out_and_the_search_goes_on(bound):
    answer = search(lambda commit, run: 120 if commit >= 13 or (commit == 8 and run <= 3) else 100, bound)
    assert answer.candidates == ["13"]


def test_a_change_that_creeps_in_names_no_commit():
    with pytest.raises(Inconclusive, match=r"cannot confirm.*spread over several"):
        search(lambda commit, _: 100 + 2 * commit)


def test_of_two_steps_the_answer_says_that_it_is_only_a_part():
    answer = search(lambda commit, _: 100 + 9 * (commit >= 3) + 11 * (commit >= 12))
    assert answer.candidates == ["12"] and "% of the change between the ends" in answer.words


def test_a_metric_may_start_at_zero_and_commits_may_be_untestable():
    def value(commit, _):
        if commit in (7, 8):
            raise RunFailed(str(commit), "no build", conclusive=False)
        return 3 * (commit >= step)

    step = 11
    assert search(value).candidates == ["11"]
    step = 8
    assert sorted(search(value).candidates) == ["7", "8", "9"]


def test_a_step_is_found_at_its_turn_and_noise_is_not():
    assert [soak(seed, 40, 0.2)[1] for seed in range(5)] == [20] * 5
    assert [soak(seed, 50) for seed in range(5)] == [None] * 5


def test_a_bad_spell_is_no_step_and_hides_none():
    machine = Machine(1)
    levels = [1] * 15 + [1.5] * 2 + [1] * 15 + [1.3] * 8
    values = [level * machine.dice.gauss(1, 0.01) for level in levels]
    assert not any(first_step(values[:count], 0.05) for count in range(33))
    assert first_step(values, 0.05).first == 32


@pytest.mark.parametrize("settling", [[0.8], [1.2], [0.7, 0.85], [3], [0.9, 0.9], [1.3, 1.3, 1.1]], ids=str)
@pytest.mark.parametrize("step", [-0.3, 1.0])
def test_a_step_begins_with_its_first_turn_though_the_new_level_takes_time_to_settle(settling, step):
    for random in seeded(20):
        shares = [0] * 8 + settling + [1] * 12
        values = [(1 + step * share) * random.gauss(1, 0.003) for share in shares]
        after_each_turn = (first_step(values[:count], 0.05) for count in range(len(values)))
        assert next(filter(None, after_each_turn)).first == 8
