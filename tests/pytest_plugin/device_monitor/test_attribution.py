import pytest

from outlast._pytest.device_monitor.attribution import Device

GIB = 1 << 30
WORKERS = {0: [10, 11], 1: [20]}
LOCAL = {10, 11, 20, 99}


class Card:
    def __init__(self, **held):
        self.held = {int(pid[1:]): size * GIB for pid, size in held.items()}

    def used(self, uuid):
        return GIB + sum(self.held.values())

    def processes(self, uuid):
        return self.held


@pytest.mark.parametrize(
    ("before", "now", "usage"),
    [
        (Card(), Card(p10=1, p11=2, p20=4), {0: (3, True), 1: (4, True)}),
        (Card(), Card(p99=5), {0: (0, True), 1: (0, True)}),
        (Card(), Card(p10=1, p5000=4), {0: (1, True), 1: (0, True)}),
        (Card(p5000=2), Card(p5000=2), {0: (0, True), 1: (0, True)}),
        (Card(p5000=2), Card(p5000=2, p5001=1, p5002=2), {0: (3, False), 1: (3, False)}),
    ],
    ids=["by id", "a neighbour", "another container", "there before", "the host's ids"],
)
def test_whose_the_memory_is(before, now, usage):
    device = Device(before, ["GPU-a"], True, LOCAL)
    before.held = now.held
    assert {slot: (size / GIB, own) for slot, (size, own) in device.usage(WORKERS).items()} == usage


def test_a_device_that_may_be_any_of_several_is_measured_only_by_process_id():
    card = Card(p5000=1)
    device = Device(card, ["GPU-a", "GPU-b"], False, LOCAL)
    assert device.usage(WORKERS) == {}
    card.held = {20: GIB}
    assert device.usage(WORKERS) == {0: (0, True), 1: (GIB, True)}
