"""`--outlast-threads auto` on TensorLy's tests of its decompositions, with PyTorch behind them. It needs both."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Row, in_turns

MODULES = [
    f"tensorly.decomposition.tests.test_{name}" for name in ("tucker", "robust_decomposition", "tr_als")
]


def run(folder: Path) -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ("torch", "tensorly"))):
        return
    place = suites.make_suite(folder / "suite")

    def seconds(*flags: str) -> float:
        return suites.run_pytest(
            place, "--pyargs", *MODULES, *suites.outlast(), *flags, TENSORLY_BACKEND="pytorch"
        )

    seconds("--collect-only")  # for the bytecode
    times = in_turns({"auto": lambda: seconds("--outlast-threads=auto"), "unset": seconds})
    advice = "advised" if "--outlast-threads auto" in (place / "benchmark.log").read_text() else "not advised"
    detail = f"{times['auto']:.1f} s against {times['unset']:.1f} s; {advice} by the summary; {suites.last_line(place)}"
    yield Row(
        "TensorLy's decompositions on PyTorch", times["auto"] / times["unset"], "of no flag", None, detail
    )
