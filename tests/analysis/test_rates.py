import pytest
from scipy.stats import binomtest

from outlast._analysis.rates import failure_rate_interval


@pytest.mark.parametrize(("failures", "runs"), [(0, 1), (1, 1), (0, 200), (1, 37), (10, 11), (3, 1_000_000)])
def test_the_interval_is_scipys(failures, runs):
    expected = binomtest(failures, runs).proportion_ci(method="exact")
    assert failure_rate_interval(failures, runs) == pytest.approx(tuple(expected), rel=1e-4)
