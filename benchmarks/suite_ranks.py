"""Tests of two ranks, beside the usual ways to start them. It needs PyTorch, and mpi4py with an MPI."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Rounds, Row, in_turns

TORCH_TESTS, MPI_TESTS = 50, 20
ALL_REDUCE = """
import os, socket, pytest, torch, torch.distributed as dist

def all_reduce():
    dist.init_process_group("gloo")
    total = torch.ones(4)
    dist.all_reduce(total)
    assert total.tolist() == [2] * 4
    dist.destroy_process_group()
"""
TORCH_OURS = f"""{ALL_REDUCE}
@pytest.mark.outlast(ranks=2)
@pytest.mark.parametrize("case", range({TORCH_TESTS}))
def test_it(case):
    all_reduce()
"""
TORCH_SPAWN = f"""{ALL_REDUCE}
def as_rank(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    all_reduce()

@pytest.mark.parametrize("case", range({TORCH_TESTS}))
def test_it(case):
    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(as_rank, args=(port,), nprocs=2)
"""
MPI = f"""
import pytest

@pytest.mark.{{marker}}
@pytest.mark.parametrize("case", range({MPI_TESTS}))
def test_it(case{{fixture}}):
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(1) == 2
"""


def run(folder: Path) -> Iterator[Row]:
    if importlib.util.find_spec("torch"):
        ours, theirs = _suite(folder / "torch", TORCH_OURS), _suite(folder / "spawn", TORCH_SPAWN)
        times = in_turns(
            {
                "ours": lambda: suites.run_pytest(ours, *suites.outlast()),
                "theirs": lambda: suites.run_pytest(theirs),
            }
        )
        yield _row(f"{TORCH_TESTS} tests of 2 ranks on gloo", times, "`torch.multiprocessing.spawn`", 0.25)
    if importlib.util.find_spec("pytest_isolate_mpi"):
        ours = _suite(folder / "mpi", MPI.format(marker='outlast(ranks=2, launcher="mpi")', fixture=""))
        theirs = _suite(folder / "isolate", MPI.format(marker="mpi(ranks=2)", fixture=", mpi_ranks"))
        # By a variable, which its ranks inherit. It cannot pass -q on to them, so -v cancels that.
        plugin = "pytest_isolate_mpi._plugin"
        times = in_turns(
            {
                "ours": lambda: suites.run_pytest(ours, *suites.outlast()),
                "theirs": lambda: suites.run_pytest(theirs, "-v", PYTEST_PLUGINS=plugin),
            }
        )
        yield _row(f"{MPI_TESTS} tests of 2 ranks under `mpiexec`", times, "pytest-isolate-mpi", None)


def _suite(folder: Path, text: str) -> Path:
    (suites.make_suite(folder) / "test_it.py").write_text(text)
    return folder


def _row(work: str, times: dict[str, Rounds], peer: str, target: float | None) -> Row:
    detail = f"{times['ours']:.1f} s against {times['theirs']:.1f} s"
    return Row(work, times["ours"] / times["theirs"], f"of {peer}", target, detail)
