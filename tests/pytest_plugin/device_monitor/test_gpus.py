"""Whole runs with the real nvidia-ml-py, over a stand-in for NVIDIA's library."""

import csv
import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from harness import wait_until
from outlast._ledger.history import History
from pytest_plugin.support import ONE, TWO

GIB = 1 << 30
FIND = ("--outlast-devices=CUDA_VISIBLE_DEVICES", "--outlast-state=state")
CARDS = [f"GPU-aaaa-1111 Eight {8 * GIB} -1 -1 -1", f"GPU-bbbb-2222 Eight {8 * GIB} -1 -1 -1"]
SPLIT = [
    f"GPU-cccc-3333 Forty {40 * GIB} -1 -1 -1",
    f"MIG-dddd Half {8 * GIB} 0 1 0",
    f"MIG-eeee Half {8 * GIB} 0 1 1",
    f"MIG-ffff Whole {8 * GIB} 0 2 0",
]

# A library that keeps the most that it has ever used, as PyTorch does.
LIBRARY = """
    import os, pathlib, time

    def use(gib, keep=True):
        state, name = pathlib.Path(os.environ["NVML_STATE"]), os.environ["CUDA_VISIBLE_DEVICES"]
        lines = (state / "devices").read_text().splitlines()
        line = int(name) if name.isdigit() else [each.startswith(name) for each in lines].index(True)
        own, new = state / f"held/{os.getpid()}", state / f"new-{os.getpid()}"
        kept = int(own.read_text().split()[1]) if keep and own.exists() else 0
        new.write_text(f"{line} {max(int(gib * 2**30), kept)}")
        new.replace(own)
        time.sleep(0.05)
"""


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("nvml.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def gpu(suite, stand_in):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        suite.env.pop(name, None)
    suite.env |= {"LD_LIBRARY_PATH": str(stand_in), "NVML_STATE": str(suite.root / "nvml")}
    suite.write("nvml/devices", "\n".join(CARDS))
    suite.write("nvml/held/none")
    suite.write("cuda.py", LIBRARY)
    return suite


def recorded(suite):
    """Each test's device memory in the last run, in GiB."""
    ledger = History(suite.root / "state", write=False)
    with closing(ledger.connection):
        rows = ledger.attempts(ledger.runs()[0].id)
    return {row.test.partition("::test_")[2]: row.vram and row.vram / GIB for row in rows}


LARGE = """
    import cuda
    @pytest.mark.parametrize("i", range(4))
    def test_it(i):
        name = os.environ["CUDA_VISIBLE_DEVICES"]
        with spy.busy(f"{name} {i}"): cuda.use(6); spy.meet("some", int(os.environ["WIDTH"])); time.sleep(0.1)
"""


def devices_together(suite):
    return {tuple(name.split()[0] for name in pair) for pair in suite.together()}


@pytest.mark.parametrize("quirks", ["", "host-ids"])
def test_needs_are_learned_without_markers(gpu, quirks):
    gpu.write("nvml/quirks", quirks)
    gpu.tests(LARGE)
    gpu.env["WIDTH"] = "4"
    ran = gpu.pytest("--outlast-jobs=4", *FIND)
    assert ran.code == 0 and "4 workers, forked" in ran.out and "(Eight, 8.6 GB free)" in ran.out
    assert set(recorded(gpu).values()) == ({12} if quirks else {6})
    assert ("does not say which worker" in ran.out) == bool(quirks)
    (user,) = map(int, gpu.lines("nvml/users"))
    assert user not in [*gpu.pids("enter"), gpu._started[0].pid]

    gpu.env["WIDTH"] = "2"
    assert gpu.pytest("--outlast-jobs=4", *FIND).code == 0
    assert devices_together(gpu) == {("GPU-aaaa-1111", "GPU-bbbb-2222")}
    assert set(recorded(gpu).values()) == {6}


def test_compute_instances_share_the_memory_of_their_gpu_instance(gpu):
    gpu.write("nvml/devices", "\n".join(SPLIT))
    gpu.tests("pytestmark = pytest.mark.outlast(needs={'vram': '6GiB'})\n" + LARGE.replace("\n    ", "\n"))
    gpu.env["WIDTH"] = "2"
    assert gpu.pytest("--outlast-jobs=3", *FIND).code == 0
    assert devices_together(gpu) and all(pair[0] < pair[1] == "MIG-ffff" for pair in devices_together(gpu))
    assert set(recorded(gpu).values()) == {6}


@pytest.mark.parametrize(
    ("quirks", "start"),
    [("", "fork"), ("", "preload"), ("", "spawn"), ("no-processes", "fork"), ("no-sizes", "fork")],
)
def test_a_worker_that_keeps_too_much_is_replaced_before_the_next_test(gpu, quirks, start):
    gpu.write("nvml/quirks", quirks)
    gpu.write(f"nvml/held/{os.getpid()}", f"1 {2 * GIB}")
    gpu.env["CUDA_VISIBLE_DEVICES"] = "1"
    gpu.tests("""
        import cuda
        @pytest.mark.parametrize("size", [1, 2, 5.5, 0.5])
        def test_it(size): spy.log("ran", size); cuda.use(size)
    """)
    ran = gpu.pytest(ONE, f"--outlast-start={start}", *FIND)
    assert gpu.by_worker("ran") == [[1, 2, 5.5], [0.5]] and "for holding too much device memory" in ran.out
    assert recorded(gpu) == {f"it[{size}]": size for size in (1, 2, 5.5, 0.5)}


def test_a_passing_peak_and_a_childs_memory_count(gpu):
    gpu.tests("""
        import cuda
        def test_frees(): cuda.use(3); time.sleep(0.5); cuda.use(0, keep=False)
        def test_child(): subprocess.run([sys.executable, "-c", "import cuda, time; cuda.use(2); time.sleep(0.5)"])
    """)
    assert gpu.pytest(ONE, *FIND).code == 0 and recorded(gpu) == {"frees": 3, "child": 2}
    assert gpu.outlast("report", "--state=state", "--csv=out.csv").code == 0
    rows = csv.DictReader(gpu.lines("out.csv"))
    assert [row["vram_bytes"] for row in rows] == [str(3 * GIB), str(2 * GIB)]


@pytest.mark.parametrize(
    ("variable", "quirks", "dealt"),
    [
        ("1,7,0", "", {"1"}),
        ("GPU-bb,0", "", {"GPU-bb", "0"}),
        (None, "forbid-first", {"GPU-bbbb-2222"}),
        (None, "prohibit-first", {"GPU-bbbb-2222"}),
        ("0,GPU-gone,1", "", {"0"}),
    ],
)
def test_only_visible_devices_are_dealt(gpu, variable, quirks, dealt):
    gpu.write("nvml/quirks", quirks)
    gpu.env |= {"CUDA_VISIBLE_DEVICES": variable} if variable else {}
    gpu.tests("""
        import cuda
        @pytest.mark.parametrize("i", range(2))
        def test_it(i): spy.log("device", os.environ["CUDA_VISIBLE_DEVICES"]); spy.meet("both", 2); cuda.use(1)
    """)
    assert gpu.pytest(TWO, *FIND).code == 0 and set(gpu.values("device")) == dealt
    assert set(recorded(gpu).values()) == {1}


@pytest.mark.parametrize(
    ("quirks", "words"),
    [
        ("no-driver", "stays unset: NVML: Driver Not Loaded"),
        ("crash", "NVML: its process ended with SIGKILL"),
        ("hang", "NVML: no answer in"),
        ("no-memory no-processes", "NVML does not give its memory"),
    ],
)
def test_trouble_at_the_start_costs_a_notice(gpu, quirks, words):
    gpu.write("nvml/quirks", quirks)
    if quirks == "hang":
        gpu.write("conftest.py", "import outlast._pytest.engine.workers.devices as it; it._PATIENCE = 1")
    gpu.tests("def test_it(): spy.log('device', os.environ.get('CUDA_VISIBLE_DEVICES')); time.sleep(0.05)")
    ran = gpu.pytest(ONE, *FIND)
    assert ran.code == 0 and words in ran.out and recorded(gpu) == {"it": None}
    assert gpu.values("device") == ["GPU-aaaa-1111" if "no-memory" in quirks else None]


@pytest.mark.parametrize("quirk", ["crash", "hang", "lost"])
def test_trouble_during_the_run_fails_no_test(gpu, quirk):
    gpu.tests(f"""
        import cuda
        def test_before(): cuda.use(1)
        def test_breaks(): open("nvml/quirks", "w").write("{quirk}"); time.sleep(0.1)
        @pytest.mark.parametrize("i", range(3))
        def test_after(i): cuda.use(2)
    """)
    ran = gpu.pytest(ONE, *FIND)
    assert ran.code == 0 and "5 passed" in ran.out and ("not being measured" in ran.out) == (quirk == "crash")
    assert recorded(gpu)["before"] == 1 and not recorded(gpu)["after[2]"]


def test_the_monitor_does_not_outlive_a_killed_run(gpu):
    gpu.tests("def test_it(): spy.hold()")
    process = gpu.start_held(ONE, *FIND)
    assert int(gpu.read("nvml/users")) in [each.pid for each in gpu.leftovers()]
    process.kill()
    wait_until(lambda: not gpu.leftovers(), 5)


SAYS_DEVICE = """
    @pytest.mark.parametrize("i", range(4))
    def test_it(i): spy.log("device", os.environ["CUDA_VISIBLE_DEVICES"])
"""


def test_a_jetson_is_dealt_by_its_index(gpu):
    gpu.write("nvml/devices", f"36baf986-26a8-5222-9d8b-823d8d219ace Orin {8 * GIB} -1 -1 -1")
    gpu.tests(SAYS_DEVICE)
    assert gpu.pytest(ONE, *FIND).code == 0 and set(gpu.values("device")) == {"0"}


@pytest.mark.parametrize("entry", ["2", "GPU-cccc", "36baf986"])
def test_a_listed_device_that_no_worker_could_see_is_refused(gpu, entry):
    gpu.tests(SAYS_DEVICE)
    ran = gpu.pytest(TWO, f"--outlast-devices=CUDA_VISIBLE_DEVICES=0,{entry}")
    assert ran.code == 4 and f"{entry} is none of the 2 devices" in ran.out, ran


@pytest.mark.parametrize(("mps", "workers"), [(False, 2), (True, 4)])
def test_a_card_in_exclusive_mode_gets_one_worker(gpu, mps, workers):
    gpu.write("nvml/quirks", "exclusive")
    gpu.env["CUDA_MPS_PIPE_DIRECTORY"] = str(gpu.write("mps/control" if mps else "mps/other").parent)
    gpu.tests(SAYS_DEVICE)
    ran = gpu.pytest("--outlast-jobs=4", *FIND)
    assert f"{workers} workers, forked" in ran.out and ("EXCLUSIVE_PROCESS" in ran.out) != mps, ran
