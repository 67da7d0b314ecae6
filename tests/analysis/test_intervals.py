"""Intervals and verdicts, against SciPy and against chance."""

import math
import random
import statistics

import pytest

from outlast._analysis import intervals
from outlast._analysis.distributions import rank_margin, sign_margin, student
from outlast._analysis.intervals import estimate, is_precise
from seeds import seeded


def test_critical_values_are_scipys():
    from scipy import stats

    def p_value(n, m, u):
        """Of samples in which exactly u pairs are out of order."""
        new = [min(max(u - n * index, 0), n) - 0.5 + index / 1e3 for index in range(m)]
        return stats.mannwhitneyu(new, range(n), method="exact").pvalue

    for risk in (0.05, 1e-3, 5e-6):
        for freedom in (2, 3, 4, 9, 18, 121):
            assert student(freedom, risk) == pytest.approx(stats.t.isf(risk / 2, freedom), rel=1e-7)
        for n, m in ((3, 3), (4, 4), (10, 10), (3, 40), (25, 12)):
            margin = rank_margin(n, m, risk)
            assert margin is None or p_value(n, m, margin) <= risk
            assert p_value(n, m, 0 if margin is None else margin + 1) > risk
        for n in (5, 6, 30, 2000):
            margin = -1 if (found := sign_margin(n, risk)) is None else found
            assert 2 * stats.binom.cdf(margin, n, 0.5) <= risk < 2 * stats.binom.cdf(margin + 2, n, 0.5)


@pytest.mark.parametrize("count", [3, 4, 10])
def test_an_interval_holds_the_true_ratio_as_often_as_it_says(count):
    dice, held = random.Random(count), 0
    for _ in range(1000):
        old, new = ([scale * (1 + dice.expovariate(10)) for _ in range(count)] for scale in (1, 1.3))
        found = estimate(old, new, 0.05)
        held += found.low <= 1.3 <= found.high
    assert 940 <= held <= 995


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([100, 101, 99, 100.5], [120, 121, 119, 122], "worse"),
        ([100, 101, 99, 100.5], [80, 81, 79, 82], "better"),
        ([100, 101, 99, 100.5], [101, 100, 102, 99], "same"),
        ([100.0, 100.1, 100.2, 100.3], [102.0, 102.1, 102.2, 102.3], "same"),  # sure, but too small to matter
        ([100, 130, 70, 90], [101, 131, 71, 91], "unsure"),
        ([100, 100], [200, 200], "unsure"),
        ([*range(96, 105), 900], [*range(116, 126)], "worse"),
        ([45004] * 3, [49000] * 3, "worse"),
        ([7] * 3, [7] * 3, "same"),
        ([10] * 3, [11] * 3, "unsure"),  # a coarse clock
        ([0] * 4, [0] * 4, "same"),
        ([0] * 4, [5, 6, 7, 8], "worse"),
        ([-10, -11, -12, -13], [-20, -21, -22, -23], "better"),
    ],
)
def test_verdicts_where_lower_is_better(old, new, verdict):
    assert estimate(old, new, 0.05).verdict("lower", 0.05) == verdict


def test_few_samples_still_tell_a_large_change_in_a_large_table():
    assert (
        estimate([100, 101, 102, 99, 98], [200, 203, 198, 201, 199], 1e-5).verdict("higher", 0.05) == "better"
    )


def test_many_samples_give_what_listing_their_pairs_would(monkeypatch):
    dice = random.Random(0)
    old, new = ([dice.lognormvariate(mean, 0.1) for _ in range(120)] for mean in (0, 0.1))
    found = estimate(old, new, 0.01)
    monkeypatch.setattr(intervals, "_MOST_PAIRS", math.inf)
    assert found == pytest.approx(estimate(old, new, 0.01))
    assert found.ratio == pytest.approx(statistics.median(y / x for x in old for y in new))


def test_any_finite_samples_give_an_ordered_interval():
    odd = [0.0, -0.0, 1.0, -1.0, 5e-324, 1e-300, 1e300, 1.7e308, -1.7e308, 0.1, 3.0]
    for dice in seeded(1500):
        values = dice.sample(odd, dice.randint(1, 4))
        old, new = (dice.choices(values, k=dice.randint(1, 6)) for _ in "ab")
        found = estimate(old, new, dice.choice([0.05, 1e-7]))
        assert found.low <= found.ratio <= found.high, (old, new)


def test_a_median_is_precise_once_its_interval_is_narrow():
    assert not is_precise([100] * 5, 0.02) and is_precise([100] * 6, 0.02)
    assert not is_precise([100] * 7 + [150], 0.02) and is_precise([100] * 8 + [150], 0.02)
