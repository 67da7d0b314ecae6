"""`outlast run` against a real Slurm, as a user drives it."""

import itertools
import random
import re
import shutil
import signal
import time
import xml.etree.ElementTree as ET

import pytest

from campaign.backends.slurm.sandbox import Sandbox
from campaign.measuring import AROUND, HUNGRY, check_around, check_hungry
from campaign.support import FOLLOWING, HOLD, Repository, blocks, outcomes, stand_in_for_make
from harness import REPOSITORY, SCRIPTS, wait_until

PARTITION = '[partitions.cluster]\nscheduler = "slurm"\n'


def campaign(project, text):
    path = project.write("outlast.toml", text)
    path.write_text(PARTITION + path.read_text())


def one_job(project, run, *keys):
    campaign(project, "\n".join(["[jobs.a]", 'partition = "cluster"', f"run = '{run}'", *keys]))


def fake(project, program, script):
    """Puts a script on PATH in place of a Slurm program, which it can call as `$real`."""
    head = f"#!/bin/sh\nreal={shutil.which(program)}\ncd {project.root}\n"
    path = project.write(f"bin/{program}", head + script)
    path.chmod(0o755)
    project.env["PATH"] = f"{path.parent}:{project.env['PATH']}"


def kill(process):
    process.kill()
    process.wait()


def test_local_and_slurm_partitions_share_a_sweep(project, cluster):
    campaign(
        project,
        r"""
        max_jobs = 2
        prepare = ["greet() { echo hello; }"]
        [partitions.blue]
        scheduler = "slurm"
        options = ["--constraint=blue"]

        [jobs.where]
        matrix.place = ["local", "blue"]
        partition = "$place"
        build = 'test -z "${SLURM_JOB_ID-}"; touch "$OUTLAST_STAGE/built"'
        run = 'test -e "$OUTLAST_STAGE/built"; echo "$place ${SLURMD_NODENAME-here}" >> places'

        [jobs.remote-build]
        build_partition = "blue"
        build_options = ["--cpus-per-task=3"]
        build = 'test "$SLURM_CPUS_PER_TASK" = 3'

        [jobs.limited]
        partition = "cluster"
        matrix.cpus = [1, 2, 3, 4]
        options = ["--cpus-per-task=$cpus"]
        run = 'echo 1 >> load; greet; echo "cpus $SLURM_CPUS_PER_TASK"; sleep 0.5; echo -1 >> load'
        check = 'test -z "${SLURM_JOB_ID-}"; grep -q hello "$OUTLAST_LOG"; test "$cpus" != 4'
        metrics.seen = { pattern = 'cpus (\d)' }
        """,
    )
    project.sweep(75)
    found = project.cells()
    assert [name for name, cell in found.items() if cell["state"] != "passed"] == ["limited[cpus=4]"]
    assert found["limited[cpus=3]"]["metrics"]["seen"]["samples"] == [3]
    assert sorted(project.lines("places")) == ["blue n2", "local here"]
    assert max(itertools.accumulate(map(int, project.lines("load")))) <= 2


@pytest.mark.skipif(not shutil.which("time"), reason="needs GNU time")
def test_a_node_runs_setup_and_teardown_and_measures_as_this_machine_does(project, cluster):
    there = "    partition = 'cluster'\n"
    campaign(project, f"    [jobs.a]{AROUND}{there}    [jobs.there]{HUNGRY}{there}    [jobs.here]{HUNGRY}")
    check_around(project)
    cells = project.cells()
    assert check_hungry(cells["there"]) == check_hungry(cells["here"])


def test_a_server_that_has_gone_fails_the_run_on_a_node(project, cluster):
    one_job(
        project,
        """test $act = nothing || { kill -SEGV $(cat "$OUTLAST_TMP/pid"); sleep 0.2; }""",
        "matrix.act = ['nothing', 'crash']",
        """setup = 'ulimit -c 0; sleep 300 & echo $! > "$OUTLAST_TMP/pid"'""",
    )
    project.sweep(75)
    reasons = [cell["reason"] for cell in project.cells().values()]
    assert reasons == [None, "setup: all that it left running had ended before the run did"]


def test_commits_take_turns_on_slurm_across_a_killed_runner(project, cluster):
    upstream = Repository(project)
    old, new = upstream.commit(ms="100"), upstream.commit(ms="150")
    script = f'echo $OUTLAST_REPEAT >> ran; cat "$OUTLAST_CHECKOUT/ms"; [ $OUTLAST_REPEAT != 2 ] || {HOLD}'
    one_job(
        project,
        script,
        "repeats = 3",
        "metrics.t = { pattern = '(.+)', unit = 'ms' }",
        "[source]\nrepo = 'upstream'",
    )
    runner = project.start_outlast("run", "--at", old, "--at", new)
    project.await_lines("ran", 4)
    kill(runner)
    project.write("go")
    assert project.sweep(0, "--at", old, "--at", new).out.count("adopted") == 2
    assert "".join(project.lines("ran")) == "112233"
    assert "warning" not in project.expect(1, "compare", "--from", old, "--to", new, "--fail-on-worse").out


def test_a_fresh_build_waits_for_an_unselected_job_that_uses_its_folder(project, cluster):
    campaign(
        project,
        f"""
        [jobs.lib]
        build = 'echo built >> order; echo $$ > "$OUTLAST_STAGE/lib"'
        [jobs.a]
        needs = ["lib"]
        partition = "cluster"
        run = 'echo begun >> order; {HOLD}; test -e "$OUTLAST_STAGE_LIB/lib"; echo ended >> order'
        """,
    )
    runner = project.start_outlast("run")
    project.await_lines("order", 2)
    kill(runner)
    runner = project.start_outlast("run", "--fresh", "--select", "lib")
    project.await_output(runner, "adopted")
    project.write("go")
    assert project.finish(runner).code == 0
    assert project.lines("order") == ["built", "begun", "ended", "built"]
    assert project.states() == {"lib": "passed", "a": "passed"}


def test_a_node_lists_skips_and_leaves_junit(project, cluster):
    script = '[ $n != skip ] || exit 77; echo "<testsuite><testcase><$n/></testcase></testsuite>" > "$OUTLAST_OUTPUT/r"'
    listing = "matrix.n.command = 'test $SLURM_JOB_ID; echo skip; echo error; echo fine'"
    one_job(project, script, listing, "build_partition = 'cluster'", "results = 'r'", "skip_exit = 77")
    project.sweep(75)
    assert list(project.states().values()) == ["skipped", "failed", "passed"]


def test_ladders_retries_and_whole_nodes(project, cluster):
    campaign(
        project,
        """
        [jobs.ladder]
        partition = "cluster"
        run = 'sleep "$nap"'
        ladder = [{ timeout = "0.5s", env = { nap = "300" } }, { timeout = "1m", env = { nap = "0" } }]
        [jobs.flaky]
        partition = "cluster"
        run = 'test -e tried || { touch tried; exit 1; }'
        retries = 1
        [jobs.whole]
        partition = "cluster"
        exclusive = true
        run = 'test "$SLURM_CPUS_ON_NODE" = 4'
        """,
    )
    project.sweep()
    assert {name: outcomes(cell) for name, cell in project.cells().items()} == {
        "ladder": ["timeout", "passed"],
        "flaky": ["failed", "passed"],
        "whole": ["passed"],
    }


def test_status_shows_the_job_and_why_it_waits(project, cluster):
    one_job(project, "true", 'options = ["--begin=now+1hour"]')
    runner = project.start_outlast("run")
    [job_id] = wait_until(cluster.queue)
    shown = wait_until(lambda: "BeginTime" in (out := project.outlast("status").out) and out)
    assert job_id in shown
    cluster.ask("scancel", job_id)
    assert project.finish(runner).code == 75
    cell = project.cells()["a"]
    assert (outcomes(cell), cell["tries"]) == (["lost"], 1) and "CANCELLED" in cell["reason"]


def test_status_does_not_pass_off_an_old_reason_to_wait_as_news(project, cluster):
    one_job(project, "true", 'options = ["--begin=now+1hour"]')
    runner = project.start_outlast("run")
    wait_until(lambda: project.cells()["a"]["reason"] == "BeginTime")
    kill(runner)
    wait_until(lambda: project.cells()["a"]["reason"] == "BeginTime, when a sweep last looked")
    cluster.ask("scontrol", "update", f"job={cluster.queue()[0]}", "StartTime=now")
    project.sweep()
    assert [each["reason"] for each in project.cells()["a"]["attempts"]] == [None]


def test_an_unselected_job_is_awaited_only_if_it_holds_a_wanted_slot_and_then_by_name(project, cluster):
    campaign(
        project,
        f"""
        max_jobs = 1
        [jobs]
        left = {{ partition = "cluster", run = 'echo >> up; {HOLD}' }}
        rival = {{ partition = "cluster", run = "true" }}
        here = {{ run = "true" }}
        """,
    )
    runner = project.start_outlast("run", "--select", "left")
    project.await_lines("up")
    kill(runner)
    assert "adopted" not in project.sweep(0, "--select", "here").out
    runner = project.start_outlast("run", "--select", "rival")
    wait_until(lambda: re.search(r"adopted +left +job \d+", project.output(runner)))
    project.write("go")
    assert project.finish(runner).code == 0
    assert [outcomes(cell) for cell in project.cells().values()] == [["passed"]] * 3


def test_a_job_whose_inputs_were_changed_and_changed_back_unseen_runs_again(project, cluster):
    project.write("data", "false")
    one_job(project, f"echo >> up; {HOLD}; . ./data", 'inputs = ["data"]')
    runner = project.start_outlast("run")
    project.await_lines("up")
    kill(runner)
    project.write("data", "true")
    project.write("go")
    wait_until(lambda: not cluster.queue())
    project.write("data", "false")
    project.sweep(75)
    assert outcomes(project.cells()["a"]) == ["cancelled", "failed"]


def test_the_next_sweep_adopts_finished_running_and_queued_jobs(project, cluster):
    campaign(
        project,
        f"""
        max_jobs = 3
        [jobs.a]
        partition = "cluster"
        matrix.kind = ["done", "running", "queued", "unsent"]
        options = ["--nodelist=n1", "--exclusive"]
        run = '''
        echo "$kind" >> ran; echo "value 5"
        if mkdir first; then until [ -e killed ]; do sleep 0.1; done; else {HOLD}; fi
        '''
        metrics.value = {{ pattern = 'value (.)' }}
        """,
    )
    runner = project.start_outlast("run")
    wait_until(lambda: len(cluster.queue()) == 3 and project.lines("ran"))
    kill(runner)
    project.write("killed")
    wait_until(lambda: len(project.lines("ran")) == 2)
    runner = project.start_outlast("run")
    wait_until(lambda: len(cluster.queue()) == 3)
    project.write("go")
    assert project.finish(runner).code == 0
    assert sorted(project.lines("ran")) == ["done", "queued", "running", "unsent"]
    for cell in project.cells().values():
        assert outcomes(cell) == ["passed"] and cell["metrics"]["value"]["samples"] == [5]


@pytest.mark.parametrize("submitted", [True, False])
def test_a_runner_killed_inside_sbatch_submits_once_in_all(project, cluster, submitted):
    one_job(project, "echo >> ran")
    fake(project, "sbatch", f'{"$real" if submitted else ":"} "$@"; touch called; sleep 300')
    runner = project.start_outlast("run")
    wait_until((project.root / "called").exists)
    kill(runner)
    fake(project, "sbatch", 'echo >> again; exec $real "$@"')
    project.sweep()
    assert (len(project.lines("ran")), len(project.lines("again"))) == (1, int(not submitted))
    assert outcomes(project.cells()["a"]) == ["passed"]


def test_kills_at_seeded_moments_lose_nothing_and_repeat_nothing(project, cluster):
    one_job(project, 'echo "$n" >> ran', f"matrix.n = {list(range(24))}")
    moments = random.Random(4)
    for _ in range(8):
        runner = project.start_outlast("run")
        wait_until(lambda runner=runner: "to do" in project.output(runner))
        time.sleep(moments.uniform(0, 0.7))
        kill(runner)
    project.sweep()
    assert sorted(map(int, project.lines("ran"))) == list(range(24))
    assert all(outcomes(cell) == ["passed"] for cell in project.cells().values())


def test_a_dead_runners_job_is_cancelled_when_its_definition_has_changed(project, cluster):
    one_job(project, "touch up; sleep 300")
    runner = project.start_outlast("run")
    wait_until((project.root / "up").exists)
    kill(runner)
    one_job(project, "echo >> ran")
    project.sweep()
    assert len(project.lines("ran")) == 1 and not cluster.queue()


def test_soak_adopts_the_turns_of_a_killed_soak(project, cluster):
    one_job(project, f"echo >> ran; {HOLD}")
    runner = project.start_outlast("soak")
    wait_until(lambda: project.lines("ran"))
    kill(runner)
    project.write("go")
    assert project.outlast("soak", "--cells", "1").code == 0
    assert outcomes(project.cells()["a"]) == ["passed"] * len(project.lines("ran"))


def test_a_deleted_ledgers_files_are_not_taken_for_the_new_ones(project, cluster):
    one_job(project, "test ! -e ran; touch ran")
    project.sweep()
    for path in project.root.glob(".outlast/ledger.sqlite*"):
        path.unlink()
    project.sweep(75)
    assert project.cells()["a"]["reason"] == "exit status 1"


@pytest.mark.usefixtures("sandbox")
def test_jobs_that_slurm_has_forgotten(project):
    one_job(
        project,
        f'echo >> up; {HOLD}; test "$end" = pass',
        'matrix.end = ["pass", "fail", "cancel"]',
        'options = ["--comment=$end"]',
    )
    with Sandbox() as cluster:
        project.env |= {"SLURM_CONF": str(cluster.conf), "OUTLAST_SLURM_GRACE": "1s"}
        runner = project.start_outlast("run")
        wait_until(lambda: len(project.lines("up")) == 3)
        kill(runner)
        cluster.ask("scancel", dict(map(str.split, cluster.queue("%k %i")))["cancel"])
        wait_until(lambda: len(cluster.queue()) == 2)
        project.write("go")
        wait_until(lambda: not cluster.queue())
        cluster.stop_controller()
        cluster.start_controller(forget=True)
        project.sweep(75)
    found = project.cells()
    assert [outcomes(found[f"a[end={end}]"])[0] for end in ("pass", "fail", "cancel")] == [
        "passed",
        "failed",
        "lost",
    ]


def test_an_outage_costs_nothing_and_holds_up_no_local_work(project, cluster):
    campaign(
        project,
        f"""
        [jobs.early]
        partition = "cluster"
        run = 'touch up; {HOLD}'
        [jobs.gate]
        run = '{HOLD}'
        [jobs.here]
        needs = ["gate"]
        run = 'touch here'
        [jobs.late]
        needs = ["gate"]
        partition = "cluster"
        run = 'echo >> late'
        """,
    )
    runner = project.start_outlast("run")
    wait_until((project.root / "up").exists)
    cluster.stop_controller()
    project.write("go")
    wait_until(lambda: (project.root / "here").exists() and "no try is used" in project.output(runner))
    cluster.start_controller()
    assert project.finish(runner, 150).code == 0
    assert all(outcomes(cell) == ["passed"] for cell in project.cells().values())
    assert len(project.lines("late")) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_jobs_even_while_squeue_hangs(project, cluster, number):
    one_job(project, "touch up; sleep 300")
    if number == signal.SIGINT:
        fake(project, "squeue", "sleep 300")
    runner = project.start_outlast("run")
    wait_until((project.root / "up").exists)
    runner.send_signal(number)
    assert project.finish(runner).code == 128 + number
    wait_until(lambda: not cluster.queue())
    cell = project.cells()["a"]
    assert (outcomes(cell), cell["tries"]) == (["cancelled"], 0)


def test_a_job_that_an_outage_keeps_from_being_cancelled_is_adopted(project, cluster):
    one_job(project, f"echo >> ran; {HOLD}")
    runner = project.start_outlast("run")
    wait_until(lambda: project.lines("ran"))
    cluster.stop_controller()
    runner.terminate()
    ran = project.finish(runner)
    assert ran.code == 143 and "could not cancel" in ran.out, ran
    cluster.start_controller()
    project.write("go")
    project.sweep()
    assert len(project.lines("ran")) == 1 and outcomes(project.cells()["a"]) == ["passed"]


def test_a_missing_sbatch_is_an_error_before_anything_runs(project):
    one_job(project, "true", "build = ': > built'")
    project.env["PATH"] = str(SCRIPTS)
    assert "sbatch" in project.sweep(2).out and not (project.root / "built").exists()


def copy_example(project, name):
    leftovers = shutil.ignore_patterns(".outlast", "junit.xml", "__pycache__")
    shutil.copytree(REPOSITORY / "examples" / name, project.root, dirs_exist_ok=True, ignore=leftovers)


@pytest.mark.skipif(not shutil.which("cc"), reason="the example needs a C compiler")
def test_the_cluster_example(project, cluster):
    copy_example(project, "slurm")
    project.sweep()
    assert len(project.cells()["bandwidth[level=O3,threads=2]"]["metrics"]["bandwidth"]["samples"]) == 3
    log = project.outlast("logs", "two-nodes").out
    assert "on n1" in log and "on n2" in log


def test_the_shards_example(project, cluster):
    def merged():
        root = ET.fromstring(project.read("junit.xml"))
        return (
            len({case.get("name") for case in root.iter("testcase")}),
            root.get("tests"),
            root.get("failures"),
        )

    copy_example(project, "shards")
    project.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p outlast"}
    project.sweep()
    assert merged() == (18, "18", "0")
    project.write("tests/test_more.py", "def test_fails(): assert False")
    project.sweep(75)
    assert merged() == (19, "19", "1")
    assert [name for name, cell in project.cells().items() if cell["state"] != "passed"] == ["merged"]


def test_the_campaign_in_the_docs(project, cluster):
    project.campaign(*blocks("slurm", "toml"))
    project.edit("--partition=compute", "--partition=main")
    project.write("bench", "#!/bin/sh\necho $1 $SLURM_CPUS_PER_TASK >> ran")
    stand_in_for_make(project, 'install bench "$PREFIX"')
    project.write("bin/module", '#!/bin/sh\necho "$@" >> loaded').chmod(0o755)
    project.sweep()
    assert (
        sorted(project.lines("ran")) == ["1 1", "2 2", "4 4"] and project.lines("loaded") == ["load gcc"] * 6
    )
    project.write("bench", "#!/bin/sh\n[ $1 = 1 ] || kill -SEGV $$")
    project.sweep(75, "--fresh")
    assert list(project.states().values()) == ["passed", "failed", "failed"]


def test_bisecting_on_the_cluster(project, cluster):
    campaign(project, FOLLOWING + '    partition = "cluster"')
    upstream = Repository(project)
    commits = [upstream.commit(quality=quality) for quality in ("good", "bad", "bad")]
    out = project.expect(0, "bisect", "stress[plan=b]", "--good", commits[0]).out
    assert out.splitlines()[-1].endswith(commits[1]) and 3 <= out.count("queued") <= 12


@pytest.mark.parametrize("new_commit", [False, True])
def test_a_sweep_leaves_a_dead_runners_job_its_folders(project, cluster, new_commit):
    campaign(
        project,
        f"""
        [source]
        repo = "upstream"
        [jobs.vm]
        build = 'touch "$OUTLAST_STAGE/vm"'
        [jobs.a]
        needs = ["vm"]
        partition = "cluster"
        run = '''
        touch "$OUTLAST_STAGE/own"; echo >> ran
        if [ "$(wc -l < ran)" = 2 ]; then {HOLD}; fi
        ls "$OUTLAST_STAGE/own" "$OUTLAST_STAGE_VM/vm" "$OUTLAST_CHECKOUT"
        '''
        [jobs.b]
        run = 'true'
        """,
    )
    (upstream := Repository(project)).commit()
    runner = project.start_outlast("soak", "--select", "a")
    project.await_lines("ran", 2)
    kill(runner)
    if new_commit:
        upstream.commit()
        project.sweep(0, "--select", "b")
    runner = project.start_outlast("run")
    project.await_output(runner, "adopted")
    project.write("go")
    assert project.finish(runner).code == 0
    assert outcomes(project.cells()["a"]) == ["passed"] * (2 + new_commit)
    assert not project.folders("stages")


@pytest.mark.parametrize(
    ("command", "option", "values"),
    [
        ("run", "--nodelist", '["n2", "n1"]'),
        ("run", "--constraint", '["blue", "red"]'),
        ("soak", "--nodelist", '["n2", "n1"]'),
    ],
)
def test_a_job_that_waits_for_a_drained_node_lets_healthy_nodes_go_first(
    project, cluster, command, option, values
):
    project.campaign(f"""
        partitions.cluster = {{ scheduler = "slurm", max_jobs = 1 }}
        [jobs.a]
        partition = "cluster"
        matrix.node = {values}
        options = ["{option}=$node"]
        run = 'echo "$SLURMD_NODENAME" >> ran'
    """)
    cluster.ask("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    try:
        runner = project.start_outlast(command, *(["--rounds", "1"] if command == "soak" else []))
        project.await_lines("ran")
    finally:
        cluster.ask("scontrol", "update", "NodeName=n2", "State=RESUME")
    ran = project.finish(runner)
    assert ran.code == 0 and project.lines("ran") == ["n1", "n2"], ran
    assert "pending: ReqNodeNotAvail" in ran.out and "down or drained: n2" in ran.out, ran
    assert not any(cell["failed_tries"] for cell in project.cells().values())
