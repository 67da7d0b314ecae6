"""Run `pytest` here, with PyTorch installed. No GPU is needed. The last test is meant to fail."""

import ctypes

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed


@pytest.fixture
def rank():
    dist.init_process_group("gloo")
    yield dist.get_rank()
    dist.destroy_process_group()


@pytest.mark.outlast(ranks=2)
def test_all_reduce(rank):
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    assert total.item() == 3


@pytest.mark.outlast(ranks=4)
def test_broadcast(rank):
    weights = torch.full([3], rank)
    dist.broadcast(weights, src=3)
    assert weights.tolist() == [3, 3, 3]


def load_shard(number):
    """Stands for a native loader with a fault: it reads through a null pointer for shard 2."""
    print(f"loading shard {number}")
    if number == 2:
        ctypes.string_at(0)
    return torch.ones(3)


@pytest.mark.outlast(ranks=3)
def test_sharded_sum(rank):
    total = load_shard(rank)
    dist.all_reduce(total)
    assert total.tolist() == [3, 3, 3]
