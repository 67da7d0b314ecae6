"""`--outlast-threads auto` on tests that train small PyTorch models. It needs PyTorch."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Row, medians

TESTS = 24
TRAINING = """
import torch
from torch import nn

def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 30 * 30, 10))
    images, labels, losses = torch.randn(32, 3, 32, 32), torch.randint(10, [32]), []
    for _ in range(30):
        model.zero_grad()
        losses.append(nn.functional.cross_entropy(model(images), labels))
        losses[-1].backward()
        for weights in model.parameters():
            weights.data -= 0.003 * weights.grad
    assert losses[-1] < losses[0]
"""


def run(folder: Path) -> Iterator[Row]:
    if not importlib.util.find_spec("torch"):
        return
    place = suites.make_suite(folder / "suite", ["conftest.train()"] * TESTS, conftest=TRAINING)
    times = medians(
        {
            "auto": lambda: suites.run_pytest(place, *suites.outlast(), "--outlast-threads=auto"),
            "unset": lambda: suites.run_pytest(place, *suites.outlast()),
        }
    )
    advice = "advised" if "--outlast-threads auto" in (place / "benchmark.log").read_text() else "not advised"
    detail = f"{times['auto']:.1f} s against {times['unset']:.1f} s; {advice} by the summary"
    yield Row(
        f"{TESTS} tests that train a small network",
        times["auto"] / times["unset"],
        "of no flag",
        None,
        detail,
    )
