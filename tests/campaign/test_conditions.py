"""Machines and shells that are less kind than a developer's."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from campaign.support import FOLLOWING, HOLD, CampaignProject, Repository, outcomes
from harness import skip_unless_in_ci

CROWD = f"[jobs.a]\nmatrix.n = {list(range(64))}\nexpect = 'done'\nrun = 'echo >> up; {{}}; echo done'"


def test_64_slots(project):
    project.campaign(CROWD.format("flock --shared gate true"), slots=64)
    gate = project.start("flock", "--no-fork", "gate", "sh", "-c", "echo > shut; exec sleep 300")
    project.await_lines("shut")
    runner = project.start_outlast("run")
    project.await_lines("up", 64)
    gate.kill()
    assert project.finish(runner).code == 0 and len(project.lines("up")) == 64


def test_a_low_limit_on_open_files_costs_slots_and_no_results(project):
    project.campaign(CROWD.format("sleep 0.1"), slots=64)
    ran = project.run("sh", "-c", "ulimit -n 40; exec outlast run")
    assert ran.code == 0 and "ulimit -n" in ran.out and len(project.lines("up")) == 64, ran


@pytest.mark.parametrize("streams", ["<&- >&- 2>&-", ">&-", "2>&-", "> /dev/full 2>&1"])
def test_a_sweep_needs_no_standard_streams(project, streams):
    project.campaign("jobs.a = { run = 'cat; echo said', expect = 'said' }")
    assert project.run("sh", "-c", f"exec outlast run {streams}").code == 0
    assert project.states() == {"a": "passed"}


@pytest.mark.parametrize(
    "command", ["run", "run --dry-run", "status", "status --json", "logs a[n=0]", "schema"]
)
def test_an_output_pipe_that_nobody_reads(project, command):
    project.campaign(
        f"[jobs.a]\nmatrix.n = {list(range(5 if command == 'run' else 2000))}\nrun = 'seq 99999'"
    )
    if command.startswith("logs"):
        project.sweep(0, "--select", "a[n=0]")
    reading, writing = os.pipe()
    os.close(reading)
    with (project.root / "errors").open("w") as errors:
        project.expect(0, *command.split(), stdout=writing, stderr=errors)
    os.close(writing)
    assert project.read("errors") == ""
    assert command != "run" or set(project.states().values()) == {"passed"}


def test_an_inherited_ignored_sigchld_hides_no_failure(project):
    project.campaign("jobs.a.run = 'false'\njobs.b.run = 'true'")
    assert project.run("env", "--ignore-signal=CHLD", "outlast", "run").code == 75
    assert project.states() == {"a": "failed", "b": "passed"}


@pytest.mark.processes
@pytest.mark.parametrize("locale", [{}, {"LC_ALL": "C"}], ids=str)
def test_spaces_and_letters_beyond_ascii_also_in_the_c_locale(tmp_path, locale):
    project = CampaignProject(tmp_path / "my größe #1 [100%]?")
    project.env |= locale
    Repository(project).commit(quality="good")
    project.write("données/é.txt")
    project.campaign(
        FOLLOWING
        + """matrix.word = ["größe 日本"]
    inputs = ["données/*.txt"]
    check = 'test "$word" = "größe 日本"; test -d "$OUTLAST_OUTPUT"'
    """
    )
    try:
        project.sweep()
        project.expect(0, "soak", "--cells", "1")
        project.expect(0, "status")
        project.expect(0, "logs", "stress[plan=a,word=größe 日本]")
        for cell in project.cells().values():
            assert cell["state"] == "passed" and Path(cell["attempts"][0]["log"]).exists()
    finally:
        project.close()


@pytest.mark.parametrize("key", ["inputs = ['é/*']", "matrix.v = ['é']"])
def test_text_that_the_locale_cannot_hold_is_named(project, key):
    project.write("é/file")
    project.campaign(f"[jobs.a]\nrun = 'true'\n{key}")
    assert "use a UTF-8 locale" in project.sweep(2, env=project.env | {"LC_ALL": "C", "PYTHONUTF8": "0"}).out


def test_a_user_who_is_not_root(project):
    # In a user namespace root's files are still its own, this installation too, but permissions apply.
    user = [] if os.geteuid() else ["unshare", "--map-user=1000", "--map-group=1000"]
    if project.run("env", *user, "true").code:
        skip_unless_in_ci("cannot give up being root")

    def outlast(code, command):
        ran = project.run(*user, "outlast", command)
        assert ran.code == code, ran
        return ran.out

    project.campaign("""
        jobs.a.build = 'cd "$OUTLAST_STAGE"; mkdir -p read/only; touch read/only/file; chmod -R a-w .'
        jobs.b = { run = "setsid sleep 300 & wait", timeout = 0.2 }
    """)
    assert "warning" not in outlast(75, "run")
    assert [name[0] for name in project.folders("stages")] == ["b"] and project.folders("trash") == []
    subprocess.run(["chmod", "-R", "a-w", project.root], check=True)
    assert "1 passed, 1 failed" in outlast(0, "status")
    assert "Permission denied" in outlast(4, "run")


@pytest.mark.parametrize("then", ["exit 1", "true"])
def test_a_full_disk_stops_the_sweep_and_costs_nothing(project, then):
    project.campaign(
        f"""
        [jobs.a]
        matrix.n = [1, 2, 3]
        run = 'echo "$n" >> ran; if [ "$n" = 2 ] && [ ! -e go ]; then cat /dev/zero > disk/filler || {then}; fi'
        """,
        slots=1,
    )
    # In a mount namespace of its own, so that the small disk goes with the test.
    private = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = "mkdir -p disk; mount -t tmpfs -o size=2m small disk"
    if not shutil.which("unshare") or project.run(*private, mount).code:
        skip_unless_in_ci("cannot mount a small file system")
    script = f"""{mount}
        outlast run --state disk/state > first 2>&1 || echo $? >> codes
        outlast status --json --state disk/state > status
        cat /dev/zero >> disk/filler || outlast run --state disk/state > second 2>&1 || echo $? >> codes
        rm disk/filler; touch go
        outlast run --state disk/state
    """
    ran = project.run(*private, script)
    assert ran.code == 0, ran
    assert project.lines("codes") == ["4", "4"] and "No space left" in project.read("first")
    assert "Traceback" not in project.read("first") + project.read("second")
    cells = json.loads(project.read("status"))["cells"]
    assert [(outcomes(cell), cell["tries"]) for cell in cells] == [
        (["passed"], 0),
        (["cancelled"], 0),
        ([], 0),
    ]
    assert project.lines("ran").count("1") == 1


def test_a_state_folder_that_is_removed_in_mid_sweep(project):
    project.campaign(f"jobs.a.run = 'echo >> up; {HOLD}'\njobs.b.run = 'echo >> up; sleep 300'", slots=2)
    runner = project.start_outlast("run")
    project.await_lines("up", 2)
    shutil.rmtree(project.root / ".outlast")
    project.write("go")
    ran = project.finish(runner)
    assert ran.code == 4 and "ledger.sqlite was removed or moved while outlast was using it" in ran.out
