"""A result counts only for the inputs that it was made from."""

import os
import signal

import pytest

from campaign.support import HOLD, outcomes


def test_contents_and_names_count_but_not_times_or_the_state_folder(project):
    source = project.write("src/deep/a.c", "one")
    project.campaign("[jobs.a]\ninputs = ['**/*.c', '**/*.log', 'src']\nrun = 'echo >> ran'")
    project.write("own.log")
    project.sweep(0, "--state", "state")
    os.utime(source, (1, 1))
    project.sweep(0, "--state", "state")
    assert len(project.lines("ran")) == 1
    source.write_text("two")
    os.utime(source, (1, 1))
    project.sweep(0, "--state", "state")
    source.rename(source.with_name("b.c"))
    assert project.states("--state", "state") == {"a": "pending"} and len(project.lines("ran")) == 2


def test_a_need_with_new_inputs_redoes_its_dependants(project):
    project.write("lib.c", "one")
    project.campaign(
        "jobs.lib = { inputs = ['lib.c'], build = 'true' }\njobs.a = { needs = ['lib'], run = 'true' }"
    )
    project.sweep()
    project.write("lib.c", "two")
    assert project.states() == {"lib": "pending", "a": "pending"}


READS_LATE = f"""
    [jobs.a]
    matrix.n = [1, 2]
    inputs = ["data*"]
    run = 'echo >> begun; {HOLD}; read -r found < data; echo >> read; until [ -e end ]; do sleep 0.05; done; $found'
    [jobs.other]
    run = 'echo >> other; until [ -e last ]; do sleep 0.05; done'
"""


def begin_with_failing_data_and_read_passing_data(project, command="run"):
    project.campaign(READS_LATE, slots=1)
    project.write("data", "false\n")
    runner = project.start_outlast(*command.split())
    project.await_lines("begun")
    project.write("data", "true\n")
    project.write("go")
    project.await_lines("read")
    return runner


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("bystanders", [0, 1500])
def test_a_pass_on_edited_inputs_does_not_count_for_the_old_ones(project, number, bystanders):
    for index in range(bystanders):
        project.write(f"data{index}")
    runner = begin_with_failing_data_and_read_passing_data(project)
    project.write("end")
    project.await_lines("other")
    if number:
        project.stop(runner, number)
    else:
        project.write("last")
        ran = project.finish(runner)
        assert ran.code == 4 and "inputs changed during the sweep: data;" in ran.out
    project.write("data", "false\n")
    cells = project.cells("--select", "a")
    assert [(cell["state"], cell["tries"]) for cell in cells.values()] == [("pending", 0)] * 2


@pytest.mark.parametrize(("command", "code"), [("run", 75), ("soak --rounds 1", 1)])
def test_nor_does_one_on_inputs_that_were_changed_and_changed_back(project, command, code):
    runner = begin_with_failing_data_and_read_passing_data(project, command)
    project.write("data", "false\n")
    project.write("end")
    project.write("last")
    ran = project.finish(runner)
    assert ran.code == code and "data was written meanwhile" in ran.out
    assert outcomes(project.cells()["a[n=1]"]) == ["cancelled", "failed"]


def test_a_job_that_rewrites_its_input_unchanged_still_passes(project):
    project.write("data", "same\n")
    project.campaign("[jobs.a]\ninputs = ['data']\nrepeats = 2\nrun = 'sleep 0.05; echo same > data'")
    project.sweep()
    assert outcomes(project.cells()["a"]) == ["cancelled", "passed", "passed"]


def test_reading_huge_inputs_holds_up_neither_other_jobs_nor_a_stop(project):
    os.truncate(project.write("huge"), 1 << 39)  # sparse
    project.campaign(
        "jobs.a = { inputs = ['huge'], run = 'true' }\njobs.b = { run = 'sleep 300', timeout = 0.2 }"
    )
    runner = project.start_outlast("run")
    project.await_output(runner, "timeout after")
    assert project.stop(runner, signal.SIGINT).code == 130


def test_large_inputs_are_read_in_the_end(project):
    os.truncate(project.write("large"), 70 << 20)
    project.campaign(
        "jobs.a = { inputs = ['large'], run = 'echo a >> ran' }\njobs.b = { run = 'echo b >> ran' }"
    )
    assert "Reading the inputs of a" in project.sweep().out
    project.sweep()
    assert sorted(project.lines("ran")) == ["a", "b"]
