import sys

import pytest

from harness import wait_until
from report.support import report

# Each item is written to a file of its own, with the id of the process that wrote it.
SHARING = """
    import os, pathlib, signal, sys, time
    from outlast._report.parallel import for_each

    parent = os.getpid()
    if sys.argv[1] == "deaf":
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def write(item):
        if item == 4 and (sys.argv[1] == "fault" or (sys.argv[1] == "death" and os.getpid() != parent)):
            raise SystemExit("the disk is full")
        pathlib.Path(f"item-{item}").write_text(str(os.getpid()))
        time.sleep(0.05 * (sys.argv[1] == "slow"))

    for_each(range(int(sys.argv[2])), write, 3)
"""


def test_a_large_report_is_whole(project):
    project.campaign(
        f"""
        jobs.wide = {{ matrix = {{ a = {list(range(20))}, b = {list(range(50))} }}, run = "true" }}
        jobs.few = {{ matrix.n = [1, 2], run = "echo $n", metrics = {{ x.pattern = "(.)", y.pattern = "(.)" }} }}
        """
    )
    project.sweep(0, "--select", "few")
    assert len(report(project).follow("wide").tiles()) == 1000  # and every link has its file
    assert [len(list(project.root.glob(f"site/{kind}/*"))) for kind in ("cells", "charts")] == [1002, 2]


@pytest.mark.parametrize(("mishap", "writers"), [("none", 3), ("death", 3), ("deaf", 1)])
def test_every_item_is_written_whatever_becomes_of_a_child(project, mishap, writers):
    assert project.run(sys.executable, project.write("share.py", SHARING), mishap, 10).code == 0
    written = [path.read_text() for path in project.root.glob("item-*")]
    assert (len(written), len(set(written))) == (10, writers)


def test_a_fault_in_a_child_is_reported_once(project):
    ran = project.run(sys.executable, project.write("share.py", SHARING), "fault", 10)
    assert (ran.code, ran.out) == (1, "the disk is full\n")


def test_children_do_not_outlive_a_killed_report(project):
    parent = project.start(sys.executable, project.write("share.py", SHARING), "slow", 100_000)
    wait_until(lambda: len(project.leftovers()) == 4)
    project.stop(parent)
    assert not project.leftovers()
