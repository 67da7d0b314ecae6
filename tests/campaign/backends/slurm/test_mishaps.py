"""What a sandbox cannot be made to do: accounting, quotas, a lagging file system, other clusters.

The fakes' words are from Slurm's own programs.
"""

import asyncio
import itertools
import time

import pytest

from campaign.backends.slurm.support import Runner, until
from outlast._campaign.backends.interface import Output, StillQueued
from outlast._system.errors import CampaignError

DOWN = Output(1, "", "slurm_load_jobs error: Unable to contact slurm controller (connect failure)\n")
TIMED_OUT = Output(
    1, "", "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation\n"
)
POLICY = (
    "sbatch: error: {}\nsbatch: error: Batch job submission failed: "
    "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)\n"
)
DATABASE_DOWN = Output(1, "", "sacct: error: Problem talking to the database: Connection refused\n")
SILENT = ACCEPTED = Output(0, "", "")
HANG = object()


class Scene(Runner):
    """One command, job 7, and fakes that give scripted answers: each in turn, then the last for ever."""

    def __init__(self, folder, **pace):
        quick = {"quickest_poll": 0.005, "slowest_poll": 0.05, "first_resubmission": 0.01, "hopeless": 0.02}
        super().__init__(folder, **quick | {"grace": 60, "requeue": 60, "cancel": 60} | pace)
        self.job = self.command()
        self.script("sbatch", Output(0, "7\n", ""))
        self.script("squeue", SILENT)
        self.script("scancel", ACCEPTED)
        self.script("sacct", Output(1, "", "Slurm accounting storage is disabled\n"))

    def script(self, program, *answers):
        turns = itertools.chain(answers, itertools.repeat(answers[-1]))

        async def fake(_):
            answer = next(turns)
            if answer is HANG:
                await asyncio.Event().wait()
            return answer() if callable(answer) else answer

        self.fakes[program] = fake

    def listed(self, state, code=0, reason="None"):
        return Output(0, f"6|other|RUNNING|0|None\n7|outlast-{self.job.token}|{state}|{code}|{reason}\n", "")

    def accounted(self, state, code="0:0"):
        return Output(0, f"7|outlast-{self.job.token}|{state}|{code}\n", "")

    def file(self, kind):
        return self.job.log.with_suffix(f".{self.job.token}.{kind}")

    def write_result(self, outcome=0, token=None, log="", size=0):
        self.job.log.write_text(log)
        self.file("claim").write_text("7\n")
        record = f"{token or self.job.token} 7 {outcome} 100.0 101.5 {size} end\n"
        self.file("result").write_text(record)

    def complete(self):
        self.write_result()
        return self.listed("COMPLETED")

    def ending(self):
        return self.run(self.job)[0]

    async def polls(self, count):
        goal = self.count("squeue") + count
        await until(lambda: self.count("squeue") >= goal)

    def stopped_after(self, condition):
        async def scenario():
            job = self.start(self.job)
            await until(condition)
            self.backend.cancel(self.job.token)
            return await job

        return self.play(scenario)


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.mark.parametrize("state", ["CANCELLED", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT"])
@pytest.mark.parametrize("source", ["squeue", "sacct"])
def test_slurms_verdict_overrides_a_passing_record(tmp_path, state, source):
    scene = Scene(tmp_path, requeue=0.05)
    scene.write_result()
    scene.script(source, scene.listed(state) if source == "squeue" else scene.accounted(f"{state} by 0"))
    ending = scene.ending()
    assert ending.outcome == ("timeout" if state == "TIMEOUT" else "lost") and state in ending.reason
    assert ("OOM killer" in ending.reason) == (state == "OUT_OF_MEMORY")


def test_a_record_counts_only_after_a_final_state(scene):
    scene.write_result()
    states = ["RUNNING", "COMPLETING", "SOME_NEW_STATE", "CANCELLED"]
    scene.script("squeue", *map(scene.listed, states))
    assert scene.ending().outcome == "lost"


def test_failed_polls_change_nothing_and_warn_once(tmp_path):
    scene = Scene(tmp_path, answer=0.2, grace=0)
    scene.script("squeue", scene.listed("RUNNING"), DOWN, HANG, DOWN, DOWN, scene.complete)
    assert scene.ending().outcome == "passed"
    assert len(scene.warnings) == 1 and "Unable to contact" in scene.warnings[0]


def test_a_controller_that_is_always_slow_is_heard_in_the_end(tmp_path):
    scene = Scene(tmp_path, answer=0.1)
    scene.fakes["squeue"] = lambda _: asyncio.sleep(0.3, scene.complete())
    assert scene.ending().outcome == "passed"


def test_a_machine_with_no_slurm_configuration_stops_the_sweep(scene):
    for program in ("sbatch", "squeue"):
        scene.script(
            program, Output(1, "", f"{program}: fatal: Could not establish a configuration source\n")
        )
    with pytest.raises(CampaignError, match="configuration source"):
        scene.ending()


@pytest.mark.parametrize("accounting", [False, True])
@pytest.mark.parametrize(("status", "outcome"), [(0, "passed"), (3, "failed")])
def test_a_forgotten_job_is_judged_by_its_record(scene, accounting, status, outcome):
    scene.write_result(status)
    if accounting:
        scene.script("sacct", scene.accounted("FAILED" if status else "COMPLETED", f"{status}:0"))
    ending = scene.ending()
    assert (ending.outcome, ending.seconds) == (outcome, 1.5)


@pytest.mark.parametrize(
    "sacct", [None, SILENT, DATABASE_DOWN, Output(0, "7|someone-elses|COMPLETED|0:0\n", "")]
)
def test_a_forgotten_job_with_no_record_is_lost(tmp_path, sacct):
    scene = Scene(tmp_path, grace=0.05)
    if sacct:
        scene.script("sacct", sacct)
    ending = scene.ending()
    assert ending.outcome == "lost" and "no longer knows job 7" in ending.reason
    assert scene.count("sbatch") == 1
    assert not scene.file("sh").exists(), "it could still run"


def test_accounting_that_falters_is_asked_again(tmp_path):
    scene = Scene(tmp_path, answer=0.2)
    scene.write_result()
    scene.script("sacct", *[DATABASE_DOWN] * 5, HANG, scene.accounted("CANCELLED by 0"))
    assert "CANCELLED" in scene.ending().reason
    assert len(scene.warnings) == 1 and scene.count("sbatch") == 1


def test_accounting_that_lags_gives_no_early_verdict(scene):
    scene.write_result()
    stale = scene.accounted("RUNNING")
    scene.script("sacct", SILENT, SILENT, SILENT, stale, stale, scene.accounted("DEADLINE"))
    assert "DEADLINE" in scene.ending().reason and scene.count("sbatch") == 1


@pytest.mark.parametrize("state", ["RUNNING", "REQUEUED", None])
def test_accounting_that_is_stuck_is_not_awaited_for_ever(tmp_path, state):
    scene = Scene(tmp_path, grace=0.05)
    scene.write_result()
    scene.script("sacct", scene.accounted(state) if state else DATABASE_DOWN)
    assert scene.ending().outcome == "passed"


def test_a_job_that_comes_back_from_a_node_failure_is_followed(scene):
    scene.write_result(1)
    states = ["RUNNING", "NODE_FAIL", "PENDING", "RUNNING", "COMPLETED", "COMPLETED"]
    scene.script("squeue", *map(scene.listed, states), scene.complete)
    assert scene.ending().outcome == "passed" and scene.count("sbatch") == 1


def test_only_a_whole_record_of_this_attempt_and_a_whole_log_count(scene):
    scene.script("squeue", scene.listed("COMPLETED"))
    result = scene.file("result")
    lagging = [
        lambda: None,
        lambda: scene.write_result(token="an-older-attempt"),
        lambda: result.write_text(""),
        lambda: result.write_text(f"{scene.job.token} 7 0 100.0 101.5 0"),
        lambda: scene.write_result(log="half", size=10),
    ]

    async def scenario():
        job = scene.start(scene.job)
        for step in lagging:
            step()
            await scene.polls(3)
            assert not job.done()
        scene.job.log.write_text("half, half")
        return await job

    assert scene.play(scenario).outcome == "passed"


@pytest.mark.parametrize(
    ("state", "code", "said"), [("COMPLETED", 0, "COMPLETED"), ("FAILED", 768, "status 3")]
)
def test_a_record_that_never_arrives_has_its_own_error(tmp_path, state, code, said):
    scene = Scene(tmp_path, grace=0.02)
    scene.script("squeue", scene.listed(state, code))
    ending = scene.ending()
    assert ending.outcome == "lost" and said in ending.reason and "never appeared" in ending.reason


@pytest.mark.parametrize("limit", ["QOSMaxSubmitJobPerUserLimit", "AssocMaxSubmitJobLimit"])
def test_a_full_quota_is_waited_out(scene, limit):
    scene.write_result()
    scene.script("sbatch", *[Output(1, "", POLICY.format(limit))] * 4, Output(0, "7\n", ""))
    assert scene.ending().outcome == "passed" and scene.count("sbatch") == 5
    assert len(scene.warnings) == 1 and any(limit in (each.waiting or "") for each in scene.progress)


def test_one_job_probes_a_full_quota_for_all_and_other_queues_go_on(tmp_path):
    scene = Scene(tmp_path, first_resubmission=60)
    scene.write_result()
    full = Output(1, "", POLICY.format("QOSMaxSubmitJobPerUserLimit"))
    scene.fakes["sbatch"] = lambda argv: full if "--qos=full" in argv else Output(0, "7\n", "")
    waiting = [scene.command(options=["--qos=full"]) for _ in range(20)]

    async def scenario():
        jobs = [scene.start(command) for command in waiting]
        await until(lambda: len(scene.progress) > len(jobs))
        assert (await scene.start(scene.job)).outcome == "passed"
        for command in waiting:
            scene.backend.cancel(command.token)
        return await asyncio.gather(*jobs)

    assert {each.outcome for each in scene.play(scenario)} == {"cancelled"}
    assert scene.count("sbatch") == 2


def test_a_limit_on_each_job_is_no_quota(scene):
    scene.script("sbatch", Output(1, "", POLICY.format("QOSMaxWallDurationPerJobLimit")))
    ending = scene.ending()
    assert ending.outcome == "failed" and "QOSMaxWallDurationPerJobLimit" in ending.reason


@pytest.mark.parametrize("answer", [TIMED_OUT, HANG, SILENT, Output(1, "", "a site's wrapper broke")])
@pytest.mark.parametrize("submitted", [True, False])
def test_an_unclear_submission_is_looked_up_before_it_is_repeated(tmp_path, answer, submitted):
    scene = Scene(tmp_path, answer=0.2)
    scene.script("sbatch", answer, Output(0, "7\n", ""))
    scene.script("squeue", DOWN, scene.listed("PENDING") if submitted else SILENT, scene.complete)
    assert scene.ending().outcome == "passed"
    assert scene.count("sbatch") == (1 if submitted else 2)
    assert scene.progress[-1].job_id == "7"


@pytest.mark.parametrize(
    ("left", "outcome", "submissions"), [("", "lost", 1), ("claim", "lost", 0), ("result", "passed", 0)]
)
def test_adopting_without_an_id_submits_only_what_never_started(tmp_path, left, outcome, submissions):
    scene = Scene(tmp_path, grace=0.05)
    if left == "result":
        scene.write_result()
    elif left:
        scene.file("claim").write_text("7\n")
    assert scene.play(lambda: scene.adopt(scene.job)).outcome == outcome
    assert scene.count("sbatch") == submissions


def test_max_pending_counts_from_before_the_adoption(scene):
    scene.job = scene.command(max_pending=3600)
    pending = scene.listed("PENDING", reason="ReqNodeNotAvail, UnavailableNodes:n[1-2]")
    scene.script("squeue", lambda: scene.listed("CANCELLED") if scene.count("scancel") else pending)
    ending = scene.play(lambda: scene.adopt(scene.job, "7", age=3601))
    assert ending.outcome == "lost" and "ReqNodeNotAvail, UnavailableNodes:n[1-2]" in ending.reason


def test_a_job_that_starts_as_max_pending_runs_out_keeps_its_result(scene):
    scene.job = scene.command(max_pending=0.001)
    scene.write_result()
    scene.script("squeue", lambda: scene.listed("COMPLETED" if scene.count("scancel") else "PENDING"))
    assert scene.ending().outcome == "passed"


def test_another_cluster_is_asked_about_its_own_jobs(scene):
    scene.job = scene.command(options=["-M", "far"])
    scene.script("sbatch", Output(0, "Welcome!\n7;far\n", ""))
    scene.script("squeue", lambda: scene.listed("CANCELLED" if scene.count("scancel") else "RUNNING"))
    assert scene.stopped_after(lambda: scene.count("squeue")).outcome == "cancelled"
    assert all("--clusters=far" in argv for argv in scene.calls[1:])
    assert scene.progress[-1].job_id == "7;far"


def test_stopping_does_not_wait_for_a_hung_poll(tmp_path):
    scene = Scene(tmp_path, cancel=1)
    scene.script("squeue", HANG)
    assert scene.stopped_after(lambda: scene.count("squeue")).outcome == "cancelled"
    assert scene.calls[-1] == ["scancel", "--quiet", "7"]


def test_stopping_during_a_hung_sbatch_cancels_by_name(tmp_path):
    scene = Scene(tmp_path, cancel=2)
    scene.script("sbatch", HANG)
    assert scene.stopped_after(lambda: scene.count("sbatch")).outcome == "cancelled"
    assert f"--name=outlast-{scene.job.token}" in scene.calls[1]


def test_a_job_that_cannot_be_cancelled_is_left_for_adoption(tmp_path):
    scene = Scene(tmp_path, cancel=0.2)
    scene.script("squeue", DOWN)
    scene.script("scancel", DOWN)
    with pytest.raises(StillQueued, match="7"):
        scene.stopped_after(lambda: scene.count("squeue"))
    assert scene.file("sh").exists()


def test_a_job_that_ended_just_before_the_stop_keeps_its_result(scene):
    scene.write_result()
    scene.script("squeue", lambda: scene.listed("COMPLETED" if scene.count("scancel") else "RUNNING"))
    assert scene.stopped_after(lambda: scene.count("squeue")).outcome == "passed"


def test_one_poll_serves_all_jobs_and_backs_off_while_nothing_changes(tmp_path):
    scene = Scene(tmp_path, slowest_poll=30)
    commands = [scene.command() for _ in range(5)]
    listing = "".join(f"{n}|outlast-{each.token}|PENDING|0|Priority\n" for n, each in enumerate(commands))
    moments = []

    def squeue():
        moments.append(time.monotonic())
        return Output(0, f"{listing}{len(moments) + 100}|the user's own|RUNNING|0|None\n", "")

    async def scenario():
        jobs = [scene.adopt(command, "1") for command in commands]
        await scene.polls(10)
        for job in jobs:
            job.cancel()

    scene.script("squeue", squeue)
    scene.play(scenario)
    assert moments[-1] - moments[-2] > 0.25  # fifty times the quickest; a loaded machine only adds to it


@pytest.mark.parametrize(
    ("sibling", "outcome"), [("COMPLETED", "passed"), ("CANCELLED", "lost"), (None, "passed")]
)
def test_a_job_that_a_sibling_cluster_ran_is_followed_there(tmp_path, sibling, outcome):
    scene, polls = Scene(tmp_path), itertools.count()

    def squeue(argv):
        listing = scene.listed("REVOKED").stdout
        if next(polls) > 5:
            scene.write_result()
            if sibling and "--federation" in argv:
                listing += scene.listed(sibling).stdout
        return Output(0, listing, "")

    scene.fakes["squeue"] = squeue
    assert scene.run(scene.job)[0].outcome == outcome and scene.count("squeue") > 5
