"""The manual's recipes, each with a case that should fail. `campaign/test_docs.py` has those of campaigns."""

import re

import pytest

from campaign.support import blocks


@pytest.fixture(autouse=True)
def only_outlast(project):
    project.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p outlast"}


def test_a_pull_request_that_breaks_a_function_or_an_input(project):
    (step,) = re.findall(r"run: (.*)", *blocks("affected", "yaml"))
    project.write("pytest.ini", *blocks("affected", "ini"))
    project.write("lib.py", "def size(): return 1")
    project.write("test_lib.py", "import lib\ndef test_size(): assert lib.size() == 1")
    in_a_child = "):\n    __import__('os').system('exit $SLURM_NTASKS') and pytest.fail()"
    (marked,) = blocks("affected", "python")
    project.write("test_marked.py", marked.replace("fortran(): ...", f"fortran({in_a_child}"))
    project.env["SLURM_NTASKS"] = "0"
    assert project.run("sh", "-c", step).code == 0
    project.write("lib.py", "def size(): return 2")
    project.env["SLURM_NTASKS"] = "1"
    ran = project.run("sh", "-c", step)
    assert ran.code == 1 and "2 failed, 1 passed" in ran.out, ran
    assert project.read("junit.xml").count("<failure") == 2


def test_a_shard_fails_its_own_job_and_a_missing_one_the_last(project):
    shard, merge = blocks("shards", "sh")[0].splitlines()
    project.write("last.xml", "<testsuites/>")
    project.write("test_it.py", "\n".join(f"def test_{n}(): assert 0" for n in range(40)))
    assert project.run("sh", "-c", shard).code == 1
    ran = project.run("sh", "-c", merge)
    assert ran.code == 1 and "is missing" in ran.out and "<failure" in project.read("all.xml"), ran
