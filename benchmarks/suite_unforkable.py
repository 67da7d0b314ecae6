"""Suites that cannot be forked after collection. PyTorch, JAX, polars and gRPC are tried where they are installed."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Row, in_turns
from benchmarks.suite_costs import memory
from benchmarks.suite_speed import CRASHES, CRASHING, warm_race
from benchmarks.suites import HEAVY_IMPORTS, THREAD, make_suite, run_pytest

# Each defines `work`, which returns 4 and needs the library's threads, and calls it at import.
_LIBRARIES = {
    "torch": "import torch\ndef work(): return int(torch.ones(999, 999).matrix_power(2).clamp(0, 4).max())",
    "jax": "import jax\ndef work(): return int(jax.jit(lambda x: (x @ x).max())(jax.numpy.ones((4, 4))))",
    "polars": "import polars\ndef work(): return len(polars.LazyFrame({'n': [0, 1, 2, 3] * 9999}).unique().collect())",
    "grpc": """
import concurrent.futures, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", echo)])
channel = grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", [("grpc.enable_http_proxy", 0)])
server.start()
def work(): return len(channel.unary_unary("/Test/Echo")(b"four", timeout=30))
""",
}


def run(folder: Path) -> Iterator[Row]:
    installed = {name: f"{code}\nwork()\n" for name, code in _LIBRARIES.items() if find_spec(name)}
    for name, conftest in installed.items():
        yield _outcomes(name, folder / f"outcomes-{name}", conftest)
    place = make_suite(folder / "thread", CRASHING, 20, HEAVY_IMPORTS + THREAD)
    yield warm_race("200 tests with 20 crashes, heavy imports and a thread", 0.15, place, totals=CRASHES)
    yield memory("PSS of 8 such workers", 0.4, folder / "thread-memory", HEAVY_IMPORTS + THREAD)
    yield _spare(folder / "spare")
    if "torch" in installed:
        place = make_suite(folder / "torch", CRASHING, 20, installed["torch"])
        yield warm_race("200 tests with 20 crashes, and PyTorch used at import", 0.2, place, totals=CRASHES)
        yield memory("PSS of 8 such workers", 0.4, folder / "torch-memory", installed["torch"])


def _spare(folder: Path) -> Row:
    """Tests that wait, as for a GPU, leave a core free. A run with a budget has no spare."""
    make_suite(folder, [f"time.sleep(0.03); {body}" for body in CRASHING], 20, HEAVY_IMPORTS + THREAD)
    ours = partial(run_pytest, folder, *suites.outlast(), codes=[1])
    ours()  # for the bytecode
    taken = in_turns({"spare": ours, "none": partial(ours, "--outlast-resource=unused=1")})
    work, detail = "those 20 crashes among tests that sleep 30 ms", f"{taken['spare']:.1f} s"
    return Row(work, taken["spare"] / taken["none"], "of a run with no spare", None, detail)


def _outcomes(name: str, folder: Path, conftest: str) -> Row:
    """In the plain run, a failure stands in for each crash."""
    crash = "assert 'SPARED' not in os.environ; conftest.work(); os.abort()"
    make_suite(
        folder, ["assert conftest.work() == 4", "assert conftest.work() == 5", crash] * 4, conftest=conftest
    )
    run_pytest(folder, "--junitxml=plain.xml", codes=[1], SPARED="1")
    run_pytest(folder, "--junitxml=ours.xml", *suites.outlast(), "--outlast-timeout=60", codes=[1])
    log = (folder / "benchmark.log").read_text(errors="replace")
    differing = suites.differences(*(suites.outcomes(folder / f"{side}.xml") for side in ("plain", "ours")))
    start = next((line for line in log.splitlines() if line.startswith("outlast: ")), "forked")
    return Row(f"{name} used at import, with failures and crashes", len(differing), "differ", 0, start)
