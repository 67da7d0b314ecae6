from types import SimpleNamespace

import pytest

from outlast._ledger.history import Known
from outlast._pytest.engine.model import Test
from outlast._pytest.engine.schedule.device_needs import DevicePlan, DeviceSet
from outlast._pytest.main.history.recorder import merge_vram
from outlast._scheduler.model import Lease, Pool

GIB = 1 << 30
CARDS = DeviceSet("ab", {"a": 12 * GIB, "b": 12 * GIB})


def plan(peaks, jobs=4, shared=None, each=None):
    """Returns the plan and each test's need. Sizes are in GiB, and a peak of None was never measured."""
    settings = SimpleNamespace(resources=shared or {}, device_resources=each or {})
    tests = [Test(None, index, str(index), 0, 0) for index in range(len(peaks))]
    known = {str(index): Known(1, 0, False, peak and int(peak * GIB)) for index, peak in enumerate(peaks)}
    made = DevicePlan(Pool(jobs), CARDS, settings)
    made.set_needs(tests, known)
    return made, [test.needs.get("vram", 0) / GIB for test in tests]


@pytest.mark.parametrize(
    ("peaks", "options", "needs"),
    [
        ([1, 6, None], {}, [0, 0, 0]),
        ([1, 2, None, 6.2, 40], {}, [2, 2, 2, 7, 12]),
        ([1, 11, 40], {"jobs": 2}, [0, 0, 0]),
        ([1, 11], {"shared": {"vram": 8}}, [0, 0]),
        ([1, 3.2, 9], {"each": {"vram": 6 * GIB}}, [1, 3.5, 6]),
    ],
)
def test_needs_count_only_where_they_matter_and_small_ones_are_alike(peaks, options, needs):
    made, found = plan(peaks, **options)
    assert found == needs and bool(made.pool.device_budgets["a"]) == any(needs)


@pytest.mark.parametrize(
    ("peak", "jobs", "holds", "limit"), [(1, 4, 0, 5.4), (7, 4, 7, 7), (7, 4, 2, 2), (0.1, 64, 0, 1)]
)
def test_a_worker_may_keep_its_need_or_else_its_share(peak, jobs, holds, limit):
    lease = Lease("", 0, [], {"vram": holds * GIB}, False)
    assert plan([peak], jobs)[0].vram_limit(lease) / GIB == pytest.approx(limit)


def test_the_smallest_device_bounds_the_automatic_number_of_workers():
    assert DeviceSet("abb", {"a": 7 * GIB, "b": 80 * GIB}).most_workers == 6
    assert DeviceSet("ab", {"a": 0}).most_workers == 2


@pytest.mark.parametrize(
    ("past", "new", "failed", "kept"),
    [
        ((8, True), None, False, (8, True)),
        ((8, True), (1, True), False, (6, True)),
        ((8, False), (1, True), False, (1, True)),
        ((2, True), (8, False), False, (2, True)),
        ((8, True), (2, False), False, (6, True)),
        ((8, False), (2, False), False, (2, False)),
        ((8, True), (1, True), True, (8, True)),
        ((2, True), (8, False), True, (8, False)),
    ],
)
def test_what_is_remembered_of_two_readings(past, new, failed, kept):
    assert merge_vram(past, new, failed) == kept
