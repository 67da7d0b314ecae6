"""Real OpenSSH and real Slurm."""

import sys

from harness import wait_until
from pytest_plugin.machines import MEET, machine_of
from pytest_plugin.support import totals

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
