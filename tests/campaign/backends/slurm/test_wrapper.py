"""The wrapper under each shell that a node may call /bin/sh, with nothing but coreutils. Needs no Slurm."""

import re
import shutil
from pathlib import Path

import pytest

from campaign.backends.slurm.support import Runner
from harness import wait_until
from outlast._campaign.backends.slurm.files import WRAPPER, Files
from outlast._campaign.backends.slurm.verdict import decide

COREUTILS = ("cat", "date", "env", "grep", "head", "ls", "mkfifo", "mv", "rm", "sleep", "timeout", "tr", "wc")


@pytest.fixture(params=["dash", "bash"])
def start(request, project):
    """Starts a job for a script. Returns its process and its files."""
    programs = {name: shutil.which(name) for name in COREUTILS} | {"sh": shutil.which(request.param)}
    if not all(programs.values()):
        pytest.skip(f"needs {request.param} and coreutils")
    folder = project.root / "bin"
    folder.mkdir()
    for name, path in programs.items():
        (folder / name).symlink_to(path)
    project.env |= {"PATH": str(folder), "SLURM_JOB_ID": "7"}

    def start(script, **fields):
        files = Files(Runner(project.root).command(script, **fields))
        files.write_orders()
        return project.start(folder / "sh", WRAPPER, files.base), files

    return start


@pytest.mark.parametrize(
    ("script", "timeout", "status", "outcome"),
    [
        ("sleep 300 &", 300, 0, "0"),
        ("exit 124", 300, 124, "124"),
        ("kill -INT $$; true", None, 130, "130"),
        ("trap 'exit 0' TERM; sleep 300 & wait", 0.2, 124, "timeout"),
    ],
)
def test_the_record_and_the_exit_status_agree(project, start, script, timeout, status, outcome):
    job, files = start(script, timeout=timeout)
    assert project.finish(job).code == status
    assert files.record().outcome == outcome


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo oom_kill 5 > vmstat; kill -KILL $$", "killed by the kernel's OOM killer"),
        ("kill -KILL $$", "killed by SIGKILL"),
        ("echo oom_kill 5 > vmstat; exit 1", "exit status 1"),
    ],
)
def test_a_sigkill_is_the_oom_killers_only_if_the_node_has_counted_a_victim(project, start, script, reason):
    counter = project.write("vmstat", "oom_kill 4\n")
    (project.root / "bin/grep").unlink()
    grep = f'#!/bin/sh\n[ "$2" != /proc/vmstat ] || set -- "$1" {counter}\nexec {shutil.which("grep")} "$@"'
    project.write("bin/grep", grep).chmod(0o755)
    job, files = start(script)
    project.finish(job)
    assert decide(Runner(project.root).command(script), None, files.record()).reason.startswith(reason)


def test_a_timeout_lists_the_processes_in_the_log(project, start):
    job, files = start("echo before; sleep $((600 + 17)); true", timeout=1)
    assert project.finish(job).code == 124
    log = files.base.with_suffix(".log").read_text()
    assert log.startswith("before\n") and re.search(r"state S in \w*: sleep 617", log)


def test_setup_and_teardown_have_a_log_of_their_own_and_the_run_keeps_its_outcome(project, start):
    around = {
        "setup": ["/bin/sh", "-c", "echo up; sleep 300 &"],
        "teardown": ["/bin/sh", "-c", "echo down; exit 5"],
    }
    for script, status, part in (("echo ran; exit 3", 3, ""), ("echo ran", 5, "teardown")):
        job, files = start(script, **around)
        assert project.finish(job).code == status
        record = files.record()
        assert (record.outcome, record.part) == (str(status), part)
        assert project.lines(f"{files.token}.setup.log") == ["up", "down"]
        assert project.lines(f"{files.token}.log") == ["ran"]
        assert record.usage.host and record.usage.cpu_seconds >= 0 and record.usage.peak_bytes is None


def test_a_command_may_signal_its_own_group_while_it_is_measured(project, start):
    if not (time := shutil.which("time")):
        pytest.skip("needs GNU time")
    for program in (time, shutil.which("true")):
        (project.root / "bin" / Path(program).name).symlink_to(program)
    # The group's leader is `timeout`, which a signal ends until it has come to wait for its child.
    settle = (
        "read -r _ _ _ _ leader _ </proc/$$/stat; until grep -q '^State:.S' /proc/$leader/status; do :; done"
    )
    job, files = start(f"{settle}; sleep 300 & trap '' TERM; kill 0; sleep 0.1")
    assert project.finish(job).code == 0 and files.record().usage.peak_bytes > 0


def test_the_record_of_the_first_releases_wrapper_is_read(project, start):
    job, files = start("true")
    project.finish(job)
    result = Path(f"{files.base}.result")
    first, second, *_ = result.read_text().splitlines(keepends=True)
    result.write_text(first + second)
    assert files.record() is None
    result.write_text(first)
    assert (files.record().outcome, files.record().usage) == ("0", None)


def test_a_signalled_job_leaves_no_record(project, start):
    job, files = start("trap 'exit 0' TERM; : > up; sleep 300 & wait")
    wait_until((project.root / "up").exists)
    job.terminate()
    assert project.finish(job).code == 143
    assert files.signs() == (True, False)


def test_exported_variables_reach_the_command_unchanged(project, start):
    names = ("base", "log", "token", "workdir", "steps", "start", "group", "timer")
    project.env |= dict.fromkeys(names, "mine")
    job, _ = start(f"echo ${' $'.join(names)} > seen", timeout=300)
    assert project.finish(job).code == 0
    assert project.read("seen").split() == ["mine"] * len(names)


def test_secrets_are_not_on_any_command_line(project, start):
    job, _ = start(": > up; sleep 300", env={"password": "swordfish"})
    wait_until((project.root / "up").exists)
    assert not any("swordfish" in " ".join(each.cmdline()) for each in project.leftovers())
    job.terminate()
    project.finish(job)


def test_a_twin_runs_nothing(project, start):
    job, files = start("echo >> ran")
    assert project.finish(job).code == 0
    project.env["SLURM_JOB_ID"] = "8"
    assert project.run(*job.args).code != 0
    assert len(project.lines("ran")) == 1 and files.record().job_id == "7"


def test_reopening_the_output_loses_none_of_it(project, start):
    job, files = start("echo 1; echo 2; echo 3 > /dev/stderr; echo 4 > /dev/stdout")
    assert project.finish(job).code == 0
    assert project.lines(f"{files.token}.log") == ["1", "2", "3", "4"] and files.record().outcome == "0"
    assert not list(project.root.glob("*.pipe"))
