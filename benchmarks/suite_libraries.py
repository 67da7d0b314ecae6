"""Parts of real libraries' suites: each test's outcome beside plain pytest's, and wall time with 2 workers."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Row
from benchmarks.suite_speed import race

SELECTIONS = {
    "networkx": (["networkx.classes", "networkx.generators", "networkx.readwrite"], 0.55),
    "NumPy": (["numpy.ma", "numpy.polynomial"], 0.6),
    "SymPy": (["sympy.sets", "sympy.logic"], 0.8),
}


def run(folder: Path) -> Iterator[Row]:
    for name, (packages, target) in SELECTIONS.items():
        place, arguments = suites.make_suite(folder / name), ["--pyargs", *packages]
        suites.run_pytest(place, *arguments, "--junitxml=plain.xml")
        suites.run_pytest(place, *arguments, "--junitxml=ours.xml", *suites.outlast())
        plain = suites.outcomes(place / "plain.xml")
        differing = suites.differences(plain, suites.outcomes(place / "ours.xml"))
        tests = sum(map(len, plain.values()))
        yield Row(f"{name}, {tests:,} tests: outcomes", len(differing), "differ", 0, "; ".join(differing[:3]))
        yield race(f"{name}: `--pyargs {' '.join(packages)}`", target, place, arguments)

    arguments = ["--pyargs", "sympy.core", "sympy.sets", "sympy.logic", "-k", "test_basic"]
    work = f"a fresh checkout, with no rewritten bytecode: `{' '.join(arguments)}`"
    yield race(work, 0.65, suites.make_suite(folder / "fresh"), arguments, before_each=_drop_rewritten)


def _drop_rewritten() -> None:
    for file in Path(sysconfig.get_path("purelib"), "sympy").rglob("*-pytest-*.pyc"):
        file.unlink()
