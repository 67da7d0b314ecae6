"""`init`, `--select`, `status`, `logs`, `prune`, and the command line itself."""

import json
import os
import signal
from pathlib import Path

import pytest

import outlast
from campaign.support import FOLLOWING, HOLD, outcomes


def test_the_starter_runs_and_is_never_written_over_a_file(project):
    project.expect(0, "init")
    project.sweep()
    assert set(project.states().values()) == {"passed"}
    project.campaign("mine")
    project.expect(2, "init")
    assert project.read("outlast.toml") == "mine"


def test_version_and_bad_arguments(project):
    assert project.run("python", "-m", "outlast", "--version").out == f"outlast {outlast.__version__}\n"
    for args in (["rnu"], ["run", "--nonsense"], ["logs"], ["prune"]):
        project.expect(2, *args)


def test_each_command_has_its_own_summary(project):
    listed = project.expect(0, "--help").out.split("Commands:\n")[1].split("\n\n")[0]
    summaries = dict(line.split(maxsplit=1) for line in listed.splitlines())
    assert summaries["run"].startswith("Make one sweep") and len(set(summaries.values())) == len(summaries)


def test_help_loads_no_heavy_library(project):
    imported = project.run("python", "-X", "importtime", "-m", "outlast", "--help").out
    names = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
    assert "click" in names and not names & {"asyncio", "jinja2", "msgspec", "psutil", "pytest", "rich"}


def test_shell_completion_as_the_help_sets_it_up(project):
    setup = project.expect(0, "--help").out.splitlines()[-1]
    asking = (
        'COMP_WORDS=(outlast run --unt); COMP_CWORD=2; _outlast_completion outlast; echo "${COMPREPLY[@]}"'
    )
    assert project.run("bash", "-c", f"{setup}; {asking}").out.split() == ["--until-settled"]


def test_ctrl_c_outside_a_sweep_exits_as_an_interrupted_program(project):
    os.mkfifo(pipe := project.root / "in.xml")
    merging = project.start_outlast("merge", "out.xml", "in.xml")
    with pipe.open("w"):  # returns once the command is reading
        merging.send_signal(signal.SIGINT)
        ran = project.finish(merging)
    assert (ran.code, ran.out.strip()) == (130, "")


def test_select(project):
    project.campaign("""
        jobs.lib = { matrix.n = [1, 2, 10], build = "true" }
        jobs.a = { matrix.n = [1, 2, 10], needs = ["lib"], run = "true" }
        jobs.ab.run = "true"
    """)

    def picked(*globs):
        return project.sweep(0, "--dry-run", *(f"--select={glob}" for glob in globs)).out.splitlines()[:-1]

    assert picked("a[n=1]", "ab") == ["lib[n=1]", "a[n=1]", "ab"]
    assert picked("l*[n=?]") == ["lib[n=1]", "lib[n=2]"]
    assert "ab" not in picked("a")
    assert "did you mean `lib`" in project.sweep(2, "--select", "ab", "--select", "lbi").out


def test_status_has_the_promised_shape_and_makes_nothing(project):
    project.campaign(
        "[jobs.a]\nmatrix = { n = [2], x = [1.5], on = [true] }\nbuild = 'true'\nrun = 'echo said'"
    )
    assert project.expect(0, "status").out.splitlines() == ["pending   a[n=2,on=true,x=1.5]", "1 pending"]
    assert not (project.root / ".outlast").exists()
    project.sweep()
    status = json.loads(project.expect(0, "status", "--json").out)
    counts = {"passed": 1, "skipped": 0, "failed": 0, "spent": 0, "blocked": 0, "pending": 0, "running": 0}
    assert (status["format"], status["counts"]) == (1, counts)
    (cell,) = status["cells"]
    promised = {
        "job": "a",
        "params": {"n": 2, "x": 1.5, "on": True},
        "tries": 0,
        "reason": None,
        "metrics": {},
    }
    assert cell | promised == cell
    build, run = cell["attempts"]
    promised = {"stage": "run", "repeat": 1, "rung": 1, "outcome": "passed", "reason": None, "commit": None}
    assert run | promised == run and build["stage"] == "build" and run["seconds"] > 0
    assert Path(run["log"]).is_absolute() and Path(run["log"]).read_text() == "said\n"


def test_a_second_writer_is_turned_away_but_readers_are_not(project):
    project.campaign(f"jobs.a.run = 'echo so far; echo > up; {HOLD}'")
    runner = project.start_outlast("run")
    project.await_lines("up")
    for args in ("run", "soak"):
        assert "another outlast" in project.expect(3, *args.split()).out
    assert project.expect(0, "logs", "a").out == "so far\n"
    assert outcomes(project.cells()["a"]) == ["running"]
    project.sweep(0, "--dry-run")
    project.write("go")
    assert project.finish(runner).code == 0


def test_logs_are_the_bytes_of_the_last_build_or_run(project):
    project.campaign(r"""
        jobs.a = { build = "ls", run = 'printf "\377\0"; echo $OUTLAST_REPEAT >&2', repeats = 2, cleanup = "ls" }
        jobs.b = { build = "echo broken; false", run = "true" }
        jobs.c = { needs = ["b"], run = "true" }
    """)
    project.sweep(75)
    logs = project.start_outlast("logs", "a")
    assert project.finish(logs).code == 0 and logs.log.read_bytes() == b"\xff\x002\n"
    assert project.expect(0, "logs", "b").out == "broken\n"
    assert "not been built or run" in project.expect(2, "logs", "c").out
    project.expect(2, "logs", "d")


def test_logs_show_what_a_failed_check_said_on_stderr(project):
    project.campaign("jobs.a = { run = 'echo output', check = 'echo the details; echo the verdict; false' }")
    project.sweep(75)
    assert project.run("sh", "-c", "outlast logs a > out 2> err").code == 0
    assert project.lines("out") == ["output"] and project.lines("err")[1:] == ["the details", "the verdict"]


def test_prune_removes_what_is_old_and_never_a_result(project, upstream):
    project.campaign(FOLLOWING)
    upstream.commit(quality="bad")
    assert "nothing to prune" in project.expect(0, "prune", "--keep", "0").out
    project.sweep(75)
    before = project.cells()
    assert (
        "Removed 0 logs, 0 scratch folders and 0 checkouts" in project.expect(0, "prune", "--keep", "1h").out
    )
    assert (
        "Removed 3 logs, 2 scratch folders and 1 checkouts" in project.expect(0, "prune", "--keep", "0").out
    )
    assert [project.folders(kind) for kind in ("attempts/0", "stages", "checkouts", "trash")] == [[]] * 4
    assert project.cells() == before
    assert "pruned" in project.expect(2, "logs", "vm").out
    project.sweep(75)
    assert len(project.lines("built")) == 2 and len(project.lines("ran")) == 3


@pytest.mark.parametrize("mine", ["state", "state/stages/thesis.tex"])
def test_a_state_folder_that_holds_the_users_own_things_is_refused(project, mine):
    project.campaign("jobs.a.run = 'true'")
    project.write(mine, "mine")
    project.sweep(2, "--state", "state")
    assert project.read(mine) == "mine"


def test_two_campaigns_in_one_folder_keep_their_results(project):
    for name in "ab":
        project.write(f"{name}.toml", f"jobs.same.run = 'echo {name} >> ran'")
    for name in "abab":
        project.sweep(0, f"{name}.toml")
    assert project.lines("ran") == ["a", "b"]


def test_odd_paths_get_a_message(project):
    project.campaign("[jobs.a]\nrun = 'true'\nworkdir = '$place'")
    assert "UTF-8" in project.expect(2, "status", "--state", "caf\udce9").out
    project.sweep(75, env=project.env | {"place": "caf\udce9"})
    assert "caf\\udce9" in project.cells()["a"]["reason"]
    project.write(".outlast/attempts/.DS_Store")
    assert "Removed 1 logs" in project.expect(0, "prune", "--keep", "0").out
    (project.root / "loop").symlink_to("loop")
    project.expect(2, "status", "loop/outlast.toml")
    project.campaign("source.repo = '~no-such-user/x'\n[jobs.a]\nrun = 'true'")
    assert "could not fetch" in project.sweep(4).out
