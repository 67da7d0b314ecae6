"""The back end and its wrapper against a real Slurm."""

import asyncio
import os
import signal

import pytest

from campaign.backends.slurm.support import Runner, until
from outlast._campaign.backends.interface import Output
from outlast._campaign.backends.slurm.files import Files

HOLD = "until [ -e go ]; do sleep 0.1; done"


@pytest.fixture
def runner(cluster, project, monkeypatch):
    monkeypatch.setenv("TEST_PROJECT", project.env["TEST_PROJECT"])  # so that leftovers fail the test
    return Runner(project.root, first_resubmission=0.1)


def fill(cluster):
    """Occupy both nodes. Returns the job's id."""
    return cluster.ask(
        "sbatch", "--parsable", "-N2", "--exclusive", "-o/dev/null", "--wrap=sleep 300"
    ).strip()


def test_endings_are_told_apart(runner):
    expected = {
        "true": ("passed", None),
        "exit 3": ("failed", "exit status 3"),
        "exit 124": ("failed", "exit status 124"),
        "kill -SEGV $$": ("failed", "killed by SIGSEGV (exit status 139)"),
        "kill -INT $$; true": ("failed", "killed by SIGINT (exit status 130)"),
        "kill -KILL 0": ("failed", "killed by SIGKILL (exit status 137)"),
        "cat; ! read line": ("passed", None),
    }
    endings = runner.run(*(runner.command(script, timeout=80) for script in expected))
    assert [(each.outcome, each.reason) for each in endings] == list(expected.values())
    assert runner.count("sbatch") == len(expected)


def test_text_stays_text(runner, project):
    odd = "a b'\"$(touch hacked)`touch hacked`\\ %j %% * é\r\n#SBATCH --partition=nope\n#PBS -q nope\n"
    folder = project.root / odd.replace("\n", "")
    folder.mkdir()
    script = 'printf %s "$value" "$1" "$PWD"; echo err >&2'
    command = runner.command(
        argv=["/bin/sh", "-ec", script, "sh", odd],
        env={"value": odd, "PATH": "/nowhere", "log": "elsewhere", "limit": "0.001"},
        workdir=str(folder),
        log=folder / "a.log",
        options=["--export=NONE", "--job-name=mine", "--output=mine.out"],
    )
    assert runner.run(command)[0].outcome == "passed"
    assert command.log.read_bytes().decode() == f"{odd}{odd}{folder}err\n"
    assert list(project.root.iterdir()) == [folder]
    assert {path.suffix for path in folder.iterdir()} == {".log", ".claim", ".result"}


def test_a_missing_folder_fails_instead_of_running_elsewhere(runner, project):
    [ending] = runner.run(runner.command(f"touch {project.root}/ran", workdir=f"{project.root}/absent"))
    assert ending.outcome == "failed" and "absent" in ending.reason
    assert not (project.root / "ran").exists()


def test_a_timeout_ends_the_whole_tree_politely_then_firmly(runner, project):
    stubborn = runner.command("trap '' TERM; setsid sleep 300 & sleep 300", timeout=1)
    polite = runner.command("trap 'sleep 0.2; echo bye; exit 0' TERM; sleep 300 & wait", timeout=3)
    untidy = runner.command("(setsid sleep 300 &); env -i TEST_PROJECT=$TEST_PROJECT sleep 300 &")
    endings = runner.run(stubborn, polite, untidy, runner.command("sleep 300", timeout=0.001))
    assert [each.outcome for each in endings] == ["timeout", "timeout", "passed", "timeout"]
    assert endings[0].reason == "timeout after 1s" and 1 <= endings[0].seconds < 30
    assert "bye" in polite.log.read_text()
    assert [each for each in project.leftovers() if each.pid != os.getpid()] == []


def test_time_in_the_queue_is_not_timed(runner, cluster):
    async def scenario():
        filler = fill(cluster)
        job = runner.start(runner.command(timeout=2))
        await until(lambda: any(each.waiting in ("Resources", "Priority") for each in runner.progress))
        await asyncio.sleep(2)
        cluster.ask("scancel", filler)
        return await job

    assert runner.play(scenario).outcome == "passed"


def test_the_callers_slurm_variables_do_not_leak(runner, monkeypatch):
    for name in ("SQUEUE_PARTITION", "SBATCH_PARTITION", "SLURM_CLUSTERS", "SLURM_CPUS_PER_TASK", "SRUN_X"):
        monkeypatch.setenv(name, "99")
    monkeypatch.setenv("BASH_FUNC_module%%", "() { echo loaded; }")
    command = runner.command(argv=["bash", "-ec", "env | grep -c '=99$' || module"], options=["-p", "secret"])
    assert runner.run(command)[0].outcome == "passed"
    assert command.log.read_text() == "0\nloaded\n"


def test_impossible_requests_fail_in_slurms_words(runner):
    words = {
        ("--partition=nope",): "invalid partition",
        ("--mem=1T",): "Memory specification can not be satisfied",
        ("--constraint=green",): "Invalid feature specification",
        ("--bogus",): "unrecognized option",
        ("--cpus-per-task=99",): "PartitionConfig",
        ("--nodes=3",): "Partition",
        ("--partition=short", "--time=10"): "Partition",
        ("--array=1-3",): "--array",
    }
    endings = runner.run(*(runner.command(options=options) for options in words))
    for ending, expected in zip(endings, words.values(), strict=True):
        assert ending.outcome == "failed" and expected in ending.reason


def test_possible_requests_are_not_taken_for_impossible(runner, cluster):
    async def scenario():
        filler = fill(cluster)
        jobs = [
            runner.start(runner.command(options=["--partition=main,short", "--time=10"])),
            runner.start(runner.command(options=["--partition=short"], timeout=300)),
        ]
        await asyncio.wait(jobs, timeout=4)
        cluster.ask("scancel", filler)
        return [(await job).outcome for job in jobs]

    assert runner.play(scenario) == ["passed", "passed"]


def test_max_pending_cancels_only_what_has_not_started(runner):
    held = runner.command(options=["--hold"], max_pending=1)
    [ending] = runner.run(held)
    assert ending.outcome == "lost" and "max_pending" in ending.reason and "JobHeld" in ending.reason
    assert [argv for argv in runner.calls if argv[0] == "scancel" and "--state=PENDING" not in argv] == []


def test_max_pending_covers_a_partition_that_takes_no_job(runner, cluster):
    cluster.ask("scontrol", "create", "PartitionName=closed", "Nodes=n1", "State=DRAIN")
    try:
        endings = runner.run(
            *(runner.command(options=["--partition=closed"], max_pending=1) for _ in range(2))
        )
    finally:
        cluster.ask("scontrol", "delete", "PartitionName=closed")
    assert all(
        each.outcome == "lost" and "max_pending" in each.reason and "drain" in each.reason for each in endings
    )


def test_a_cancelled_job_never_passes_even_by_its_files(runner, cluster, project):
    """The command exits 0 on Slurm's SIGTERM, which it may get before the wrapper does."""
    commands = [runner.command("trap 'exit 0' TERM; echo >> up; sleep 300 & wait") for _ in range(8)]

    async def scenario():
        jobs = [runner.start(command) for command in commands]
        await until(lambda: len(project.lines("up")) == len(jobs))
        cluster.ask("scancel", *cluster.queue())
        return await asyncio.gather(*jobs)

    for ending, command in zip(runner.play(scenario), commands, strict=True):
        assert ending.outcome == "lost" and "CANCELLED" in ending.reason
        assert Files(command).record() is None


def test_a_killed_wrapper_is_lost(runner, project):
    async def scenario():
        job = runner.start(runner.command(f"echo $SLURM_TASK_PID > pid; mv pid wrapper; {HOLD}"))
        os.kill(int(await until(lambda: project.read("wrapper"))), signal.SIGKILL)
        ending = await job
        project.write("go")
        return ending

    ending = runner.play(scenario)
    assert ending.outcome == "lost" and "SIGKILL" in ending.reason


def test_a_suspended_job_goes_on_and_its_timeout_waits(runner, cluster, project):
    async def scenario():
        job = runner.start(runner.command(f"touch up; {HOLD}; sleep 0.5; exit 7", timeout=8))
        await until((project.root / "up").exists)
        [job_id] = cluster.queue()
        cluster.ask("scontrol", "suspend", job_id)
        await asyncio.gather(asyncio.sleep(8), until(lambda: runner.progress[-1].waiting == "SUSPENDED"))
        cluster.ask("scontrol", "resume", job_id)
        project.write("go")
        return await job

    assert runner.play(scenario).reason == "exit status 7"


def test_a_job_that_an_administrator_requeues_has_one_result(runner, cluster, project):
    command = runner.command('echo "start ${SLURM_RESTART_COUNT-0}"; [ -e up ] || { touch up; sleep 300; }')

    async def scenario():
        job = runner.start(command)
        await until((project.root / "up").exists)
        [job_id] = cluster.queue()
        assert "Requeue=0" in cluster.ask("scontrol", "show", "job", job_id)
        cluster.ask("scontrol", "update", f"jobid={job_id}", "requeue=1")
        cluster.ask("scontrol", "requeue", job_id)
        return await job

    assert runner.play(scenario).outcome == "passed"
    assert command.log.read_text() == "start 1\n" and runner.count("sbatch") == 1


def test_a_submission_that_arrives_after_its_replacement_runs_nothing(runner, project):
    async def sbatch(argv):
        if runner.count("sbatch") == 1:
            return Output(1, "", "sbatch: error: Socket timed out on send/recv operation")
        await runner.really(argv)  # the first, at last
        return await runner.really(argv)

    runner.fakes["sbatch"] = sbatch
    assert runner.run(runner.command("echo >> ran; sleep 1"))[0].outcome == "passed"
    assert len(project.lines("ran")) == 1


def test_stopping_cancels_all_jobs_in_one_call(runner, project):
    commands = [runner.command("echo >> up; sleep 300", options=["-c4"]) for _ in range(5)]

    async def scenario():
        jobs = [runner.start(command) for command in commands]
        await until(lambda: len(project.lines("up")) == 2 and len({p.job_id for p in runner.progress}) == 6)
        for command in commands:
            runner.backend.cancel(command.token)
        return await asyncio.gather(*jobs)

    assert {ending.outcome for ending in runner.play(scenario)} == {"cancelled"}
    assert runner.count("scancel") == 1


def test_an_id_that_now_belongs_to_another_job_is_left_alone(runner, cluster):
    stranger = fill(cluster)
    command = runner.command(argv=[])

    async def scenario():
        job = runner.adopt(command, stranger)
        await asyncio.sleep(0)
        runner.backend.cancel(command.token)
        return await job

    assert runner.play(scenario).outcome == "cancelled"
    assert cluster.queue() == [stranger] and not runner.count("sbatch")


def test_a_timeout_that_fits_the_partition_runs_and_a_refusal_says_what_was_asked(runner):
    around = {"setup": ["true"], "teardown": ["true"], "options": ["--partition=short"]}
    fits, too_long = runner.run(runner.command(timeout=300, **around), runner.command(timeout=400, **around))
    assert (fits.outcome, too_long.outcome) == ("passed", "failed") and runner.count("sinfo") == 1
    assert too_long.reason.endswith("(it asked for --time=20 --partition=short)")
