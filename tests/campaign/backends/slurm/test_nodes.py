"""`each_node`, services and the cluster example, against a real Slurm."""

import re
import shutil

import pytest

from campaign.serving import SERVING, check_serving, needs_redis
from harness import REPOSITORY, wait_until
from outlast._campaign.backends.slurm.nodes import troubles

LISTING = """\
a|main*|up|idle~|red,ib|none
a|off|down|idle~|red,ib|none
b|main*|up|down*|blue|Not responding
c|main*|up|maint|blue,ib|none
d|off|down|idle|(null)|none
"""


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ([], {"a": "", "b": "down and not responding (Not responding)", "c": "maint"}),
        (["-C", "ib", "--reservation=x"], {"a": "", "c": ""}),
        (["--constraint=red|blue&ib"], {"a": "", "c": "maint"}),
        (["-p", "main,off", "-Cred"], {"a": ""}),
    ],
)
def test_which_nodes_can_be_used(options, wanted):
    assert troubles(options, LISTING) == wanted


def test_each_node_runs_once_and_a_drained_one_when_it_is_back(project, cluster):
    project.campaign(r"""
        partitions.all = { scheduler = "slurm", options = ["--partition=main"] }
        [jobs.a]
        partition = "all"
        each_node = true
        run = 'echo $node $SLURMD_NODENAME >> ran; [ $node = n1 ] && echo rate=100 || echo rate=60'
        metrics.rate = { pattern = 'rate=(\S+)', unit = "MB/s" }
    """)
    cluster.ask("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=bad DIMM")
    try:
        assert "a[node=n2]  n2 is drained (bad DIMM)" in project.sweep().out
        project.edit("each_node", 'options = ["--exclude=n[1]"]\neach_node')
        assert "a.node" in project.sweep(75).out
        assert "no node can be used: n2 is drained" in project.expect(0, "logs", "a.node").out
        project.edit('options = ["--exclude=n[1]"]\n', "")
    finally:
        cluster.ask("scontrol", "update", "NodeName=n2", "State=RESUME")
    wait_until(lambda: "*" not in cluster.ask("sinfo", "--noheader", "--format=%T"))
    assert "n2 is 40% slower than its peers" in project.sweep().out
    assert project.lines("ran") == ["n1 n1", "n2 n2"]
    project.expect(0, "report", "--html", "site")
    assert all("n2 is 40% slower" in project.read(f"site/{page}.html") for page in ("index", "job-a"))
    assert "rate=60" in project.run("sh", "-c", project.expect(0, "script", "a[node=n2]").out).out


def test_a_node_that_is_drained_while_its_job_waits_holds_no_sweep_up(project, cluster):
    project.campaign("""
        partitions.all = { scheduler = "slurm", max_jobs = 1 }
        jobs.a = { partition = "all", each_node = true, run = 'scontrol update NodeName=n2 State=DRAIN Reason=late' }
    """)
    try:
        out = project.sweep(0, "--until-settled").out
    finally:
        cluster.ask("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert "n2 went down or was drained while its job waited" in out and "n2 is drained (late)" in out


@needs_redis
def test_services_on_a_node(project, cluster):
    project.campaign('partitions.there.scheduler = "slurm"' + SERVING)
    check_serving(project)


@pytest.mark.skipif(not shutil.which("mpicc"), reason="needs mpich and libmpich-dev")
@pytest.mark.parametrize(("site", "nodes"), [("laptop.toml", 1), ("slurm.toml", 2)])
def test_the_cluster_example(project, cluster, site, nodes):
    shutil.copytree(REPOSITORY / "examples/cluster", project.root, dirs_exist_ok=True)
    project.edit("repeats = 3", "repeats = 1")
    project.env["OUTLAST_SITE"] = site
    assert "warning" not in project.sweep().out
    cells = project.cells()
    assert {cell["state"] for cell in cells.values()} == {"passed"}
    assert sum(name.startswith("nodes[") for name in cells) == nodes
    assert sum("latency:4096" in cell["metrics"] for cell in cells.values()) == 2
    if nodes == 2:
        project.expect(0, "report", "--html", "site")
        assert re.search(r"latency by bytes", project.read("site/job-latency.html"))
