"""Real OpenSSH and real Slurm."""

import contextlib
import sys

import pytest

from campaign.support import blocks
from harness import SCRIPTS, wait_until
from pytest_plugin.machines import MEET, machine_of
from pytest_plugin.support import totals
from remote.fixtures import serve

TESTS = (
    MEET
    + """
    @pytest.mark.parametrize("i", range(6))
    def test_it(i):
        meet()
        spy.hold()
        print("x" * 300_000)
        assert __import__("shutil").which("python").startswith(sys.prefix)
        assert os.environ.get("SLURM_CPUS_ON_NODE", "4") == "4"
"""
)


def machines(suite):
    return {machine_of(suite, name) for name in suite.results()}


def test_ssh_through_a_talkative_login_with_xdists_flags(suite, sshd):
    suite.tests(TESTS)
    specs = ["--tx=2*ssh=alpha", "--tx=ssh=beta", "--tx=ssh=stranger"]
    ran = suite.pytest("-p", "xdist", "--outlast", "-d", *specs)
    assert ran.code == 0 and totals(ran) == "6 passed" and machines(suite) == {"alpha", "beta"}, ran
    assert "alpha: 2 workers" in ran.out and "beta: 1 worker," in ran.out and "Welcome" not in ran.out
    assert (
        "stranger could not be used: ssh ended with exit status 255" in ran.out
        and "Permission denied" in ran.out
    )


def test_slurm_jobs_of_its_own_of_which_one_is_cancelled_and_one_stays_queued(suite, cluster):
    suite.env["SLURM_CONF"] = str(cluster.conf)
    suite.tests(TESTS)
    process = suite.start_held(
        "--outlast-slurm=4", "--outlast-srun=--comment=ours", "--outlast-jobs=1", holders=2
    )
    jobs = dict(line.split("|") for line in cluster.queue("%N%k|%i"))
    cluster.ask("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    try:
        cluster.ask("scancel", jobs["n2ours"])
        wait_until(lambda: "n2 was lost" in suite.output(process))
        suite.release()
        ran = suite.finish(process)
    finally:
        cluster.ask("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert ran.code == 0 and totals(ran) == "6 passed" and machines(suite) == {"n1"}, ran
    assert "not waited for: Slurm node" in ran.out


def test_slurm_inside_an_allocation_and_its_refusals(suite, cluster):
    suite.env["SLURM_CONF"] = str(cluster.conf)
    suite.tests(TESTS)
    ours = [sys.executable, "-m", "pytest", "-p", "outlast", "--junitxml=out.xml", "--outlast-jobs=1"]
    # The main process is itself a step, which holds a node's CPUs.
    ran = suite.run(
        "salloc",
        "--nodes=2",
        "--ntasks-per-node=4",
        "srun",
        "--ntasks-per-node=1",
        "--nodes=1",
        "--ntasks=1",
        *ours,
        "--outlast-slurm=auto",
    )
    assert ran.code == 0 and machines(suite) == {"n1", "n2"}, ran
    ran = suite.pytest("--outlast-slurm=1", "--outlast-srun=--partition=none")
    assert ran.code == 1 and "invalid partition" in suite.text_of("machines"), ran


def test_hosts_that_a_busy_jump_host_turns_away_are_tried_again(suite):
    suite.tests("""
        @pytest.mark.parametrize("i", range(6))
        def test_it(i): spy.meet("all", 6)
    """)
    with contextlib.contextmanager(serve)(suite, "DisableForwarding no", "MaxStartups 3") as sshd:
        ran = suite.pytest("--outlast-jobs=1", *(f"--outlast-ssh=behind-{number}" for number in range(6)))
        assert "past MaxStartups" in sshd.log()
    assert ran.code == 0 and len(machines(suite)) == 6 and "could not be used" not in ran.out, ran


BOTH = {"n1": "0,1", "n2": "0,1"}


@pytest.mark.parametrize(
    ("allocation", "options", "seen"),
    [
        ("--gpus=4", "", BOTH),
        ("--gpus=3", "", {"n1": "0,1", "n2": "0"}),
        ("--gpus=4 --ntasks-per-gpu=1", "", BOTH),
        ("--ntasks-per-node=2 --cpus-per-task=2 --gpus-per-task=1", "", BOTH),
        ("--gres=gpu:fake:2 --mem-per-gpu=100", "--exclude n1", {"n2": "0,1"}),
        ("--gpus-per-node=2", "--nodelist=n[1-2] -xn2 --gpus=1", {"n1": "0"}),
    ],
)
def test_an_agent_gets_all_that_the_allocation_has_on_its_node(suite, cluster, allocation, options, seen):
    suite.env["SLURM_CONF"] = str(cluster.conf)
    suite.tests(
        MEET
        + f"""
    @pytest.mark.parametrize("i", range(2))
    def test_it(i):
        spy.log("seen", [MACHINE, os.environ["CUDA_VISIBLE_DEVICES"]])
        spy.log("cpus", os.environ["SLURM_CPUS_ON_NODE"])
        meet({len(seen)})
    """
    )
    ours = ["-p", "outlast", "--outlast-jobs=1", "--outlast-slurm=auto", f"--outlast-srun={options}"]
    ran = suite.run("salloc", "--nodes=2", *allocation.split(), sys.executable, "-m", "pytest", *ours)
    assert ran.code == 0 and dict(suite.values("seen")) == seen, ran
    if "--cpus-per-task" in allocation:
        assert set(suite.values("cpus")) == {"4"}


@pytest.mark.parametrize(("line", "needs"), [(0, "cluster"), (1, "sshd"), (2, "tmp_path")])
def test_the_manuals_commands_with_a_failure_and_a_crash(suite, request, line, needs):
    if (server := request.getfixturevalue(needs)) and needs == "cluster":
        suite.env["SLURM_CONF"] = str(server.conf)
    suite.tests("def test_passes(): pass\ndef test_fails(): assert 0\ndef test_dies(): os.abort()")
    suite.write("stand-ins/docker", '#!/bin/sh\nshift 3; exec "$@"').chmod(0o755)
    suite.env["PATH"] = f"{suite.root}/stand-ins:{SCRIPTS}:{suite.env['PATH']}"
    command = blocks("machines", "sh")[0].splitlines()[line]
    here = {"slurm 8": "slurm 2", "=gpu": "=main", "2:00:00": "2:00", "build1": "alpha", "build2": "beta"}
    for there, word in (here | {"/src": str(suite.root)}).items():
        command = command.replace(there, word)
    ran = suite.run("sh", "-c", f"{command} -p outlast")
    assert ran.code == 1 and totals(ran) == "2 failed, 1 passed", ran
