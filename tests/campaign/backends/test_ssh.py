"""`scheduler = "ssh"`, against a real sshd."""

import asyncio
import contextlib
import signal
from pathlib import Path

import psutil
import pytest

from campaign.serving import SERVING, check_serving, needs_redis
from campaign.support import HOLD, blocks, most_at_once, outcomes
from harness import SCRIPTS, skip_unless_in_ci, wait_until
from outlast._campaign.backends.interface import Command
from outlast._campaign.backends.ssh import messages
from outlast._campaign.backends.ssh.job import Job
from remote.fixtures import serve


def on(project, hosts, job, more=""):
    project.campaign(
        f'[partitions.boxes]\nscheduler = "ssh"\nhosts = {hosts}\n{more}\n[jobs.a]\npartition = "boxes"\n{job}'
    )


def test_each_host_runs_as_many_as_it_has_slots_and_shares_the_scratch_folder(project, sshd):
    run = """
        echo "+ $MACHINE $OUTLAST_HOST $OUTLAST_SLOT" >> "marks-$MACHINE"
        until [ "$(cat marks-* | grep -c +)" -ge 3 ]; do sleep 0.05; done
        echo "ops=$(cat "$OUTLAST_STAGE/n")"; echo - >> "marks-$MACHINE"
    """
    keys = """build = 'echo "$n" > "$OUTLAST_STAGE/n"'\nmatrix.n = [1, 2, 3, 4, 5]\nmetrics.ops.pattern = 'ops=(.)'"""
    on(project, "{ alpha = 2, beta = 1 }", f"run = '''{run}'''\n{keys}")
    project.sweep()
    assert [cell["metrics"]["ops"]["median"] for cell in project.cells().values()] == [1, 2, 3, 4, 5]
    assert [most_at_once(project.lines(f"marks-{host}")) for host in ("alpha", "beta")] == [2, 1]
    seen = {*project.lines("marks-alpha"), *project.lines("marks-beta")}
    assert seen == {"-", "+ alpha alpha 0", "+ alpha alpha 1", "+ beta beta 0"}


def test_an_exclusive_run_has_its_host_to_itself(project, sshd):
    on(
        project,
        "{ alpha = 3 }",
        "matrix.n = [1, 2, 3]\nexclusive = true\nrun = 'echo + >> m; sleep 0.1; echo - >> m'",
    )
    project.sweep()
    assert project.lines("m") == ["+", "-"] * 3


def test_logs_and_result_files_come_back_from_a_host_with_a_folder_of_its_own(project, sshd, tmp_path):
    (there := tmp_path / "there/sub").mkdir(parents=True)
    job = """
        workdir = "sub"
        env.REPORT = "$OUTLAST_OUTPUT/deep/r é.xml"
        setup = "echo aside"
        results = "**/*.xml"
        reject = "^2000000$"
        check = 'test -e "$OUTLAST_LOG"'
        max_tries = 1
        matrix.n = [5, 2000000]
        run = '''
        echo "$OUTLAST_STAGE" > where; seq "$n"; mkdir "$OUTLAST_OUTPUT/deep"; touch "$OUTLAST_OUTPUT/empty"
        echo '<testsuite><testcase name="t"/></testsuite>' > "$REPORT"
        '''
    """
    on(project, '["alpha"]', job, f'folder = "{there.parent}"')
    (project.root / "sub").mkdir()
    project.sweep(1)
    small, large = project.cells().values()
    assert (small["state"], [test["name"] for test in small["tests"]]) == ("passed", ["t"])
    assert large["reason"] == "a line matches '^2000000$': 2000000"
    log = Path(large["attempts"][0]["log"])
    assert log.read_text().split() == list(map(str, range(1, 2_000_001)))
    assert log.with_suffix(".setup.log").read_text() == "aside\n" and (log.with_suffix("") / "empty").exists()
    stage = Path((there / "where").read_text().strip())
    assert not stage.is_relative_to(project.root) and not stage.parents[1].exists()


def test_a_timeout_ends_the_whole_remote_tree(project, sshd):
    on(project, '["alpha"]', "timeout = 0.5\nmax_tries = 1\nrun = 'setsid sleep 600 & echo begun; sleep 600'")
    assert "timeout after" in project.sweep(1).out
    log = project.expect(0, "logs", "a").out
    assert log.startswith("begun\n") and log.count(": sleep 600\n") == 2 and not project.leftovers()


@pytest.mark.parametrize(("number", "ran"), [(signal.SIGTERM, "cancelled"), (signal.SIGKILL, "lost")])
def test_a_stopped_runner_leaves_nothing_and_a_cell_that_waited_uses_no_try(project, sshd, number, ran):
    job = """matrix.n = [1, 2]\nrun = 'setsid sleep 600 & echo "$OUTLAST_TMP" >> up; sleep 600'"""
    on(project, '["alpha", "stranger"]', job)
    runner = project.start_outlast("run")
    project.await_lines("up")
    wait_until(lambda: [cell["reason"] for cell in project.cells().values()] == [None, "waiting for a host"])
    project.stop(runner, number)
    assert [outcomes(cell) for cell in project.cells().values()] == [[ran], ["cancelled"]]
    assert not Path(project.lines("up")[0]).parents[1].exists()


@pytest.mark.parametrize("fault", ["killed", "silent", "relay"])
def test_a_host_that_goes_down_uses_no_try_and_is_tried_again(project, sshd, fault):
    on(
        project,
        '["alpha"]',
        f"max_tries = 1\nrun = 'echo $$ >> up; {HOLD}'",
        'lost_after = "3s"' * (fault == "silent"),
    )
    runner = project.start_outlast("run")
    project.await_lines("up")
    if fault == "relay":
        next(each for each in psutil.Process(runner.pid).children() if "relay" in each.cmdline()[3]).kill()
    else:
        agent = psutil.Process(int(project.lines("up")[0])).parents()[1]
        agent.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    project.await_lines("up", 2)
    assert not psutil.pid_exists(int(project.lines("up")[0]))
    project.write("go")
    ran = project.finish(runner)
    assert ran.code == 0 and "host alpha is down" in ran.out, ran
    assert outcomes(project.cells()["a"]) == ["cancelled", "passed"]


def test_a_cell_that_takes_its_host_down_every_time_is_lost_in_the_end(project, sshd):
    on(project, '["alpha", "beta"]', "max_tries = 1\nrun = 'kill -9 $(ps -o ppid= -p $PPID); sleep 600'")
    assert "went down 3 times in a row" in project.sweep(1).out
    assert outcomes(project.cells()["a"]) == ["cancelled", "cancelled", "lost"]


def test_hosts_that_have_never_worked_end_the_sweep_with_their_own_words(project, sshd):
    on(project, '["stranger", "alpha"]', "run = 'true'", 'python = "/no/python"')
    out = project.sweep(75).out
    assert "Permission denied" in out and "/no/python" in out
    assert project.cells()["a"]["tries"] == 0


def test_a_host_that_does_not_see_the_state_folder_is_not_used(project, sshd, tmp_path):
    if project.run("unshare", "-rm", "true").code:
        skip_unless_in_ci("needs a mount namespace")
    hide = f'mount -t tmpfs none "{tmp_path}/hidden"; exec "$0" "$@"'
    python = project.write("python", f"#!/bin/sh\nexec unshare -rm sh -ec '{hide}' {SCRIPTS}/python \"$@\"")
    python.chmod(0o755)
    on(project, '["alpha"]', "run = 'true'", f'python = "{python}"')
    assert "give the partition a `folder`" in project.sweep(75, "--state", tmp_path / "hidden/state").out


@pytest.mark.parametrize(
    ("hosts", "job", "more", "said"),
    [
        ("[]", "run = 'true'", "", "hosts: needs at least one"),
        ('[" "]', "run = 'true'", "", "no host's name"),
        ("""["'a"]""", "run = 'true'", "", "No closing quotation"),
        ('["a"]', "run = 'true'", 'options = ["-p2"]', "before the host"),
        ('["a"]', "run = 'true'\nbuild = 'true'", 'folder = "/x"', "jobs.a.build: needs a scratch folder"),
        ('["a"]', "run = 'true'", '[partitions.b]\nhosts = ["a"]', "means nothing to the scheduler 'local'"),
    ],
)
def test_mistakes_are_refused(project, hosts, job, more, said):
    on(project, hosts, job, more)
    assert said in project.sweep(2).out


@pytest.mark.parametrize("name", ["", "..", "a/../../b", "/b", "a/", "a\0"])
def test_a_host_writes_nothing_outside_the_attempts_folder(tmp_path, name):
    async def store():
        env = {"OUTLAST_OUTPUT": str(tmp_path / "out")}
        Job(Command("1", [], env, ".", tmp_path / "log", None), print).store(
            messages.Wrote("1", "output", b"x", name)
        )

    with pytest.raises(ValueError):
        asyncio.run(store())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_manuals_campaign(project, sshd):
    text = blocks("ssh", "toml")[0].replace("gpu1", "alpha").replace("gpu2", "beta")
    project.campaign(text)
    project.write("train.sh", '#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" >> devices').chmod(0o755)
    project.sweep()
    assert len(project.lines("devices")) == 4 and set(project.lines("devices")) <= {"0", "1"}
    project.write("train.sh", "#!/bin/sh\n[ $1 != 3 ]")
    project.sweep(75, "--fresh")
    assert list(project.states().values()) == ["passed", "passed", "failed", "passed"]


@pytest.mark.parametrize("host", ["stranger", "behind-stranger", "locked-out"])
def test_no_empty_password_is_sent_and_a_host_that_wants_one_is_left_alone(project, host):
    settings = (
        "AuthenticationMethods any",
        "PasswordAuthentication yes",
        "DisableForwarding no",
        "LogLevel VERBOSE",
    )
    with contextlib.contextmanager(serve)(project, *settings) as sshd:
        # The run outlasts the first pauses after which a host that is down is tried again.
        on(project, f'["alpha", "{host}"]', "matrix.n = [1, 2, 3, 4]\nrun = 'sleep 1'")
        out = project.sweep().out
        assert f"host {host} refused the login" in out and "outlast cannot answer" in out, out
        assert "Failed password" not in sshd.log() and "Failed none" not in sshd.log()
        assert sshd.log().count("Connection from") == (3 if host == "behind-stranger" else 2)


@needs_redis
def test_services_on_a_host_that_shares_no_folder(project, sshd, tmp_path):
    project.campaign(
        f'partitions.there = {{ scheduler = "ssh", hosts.alpha = 4, folder = "{tmp_path}" }}' + SERVING
    )
    project.edit("[jobs.slow]", "[jobs.slow]\ncpus = 1")
    check_serving(project)
