"""`[notify]`."""

import json
import signal

from campaign.support import HOLD

JOB = "[jobs.a]\nmatrix.x = ['$(touch planted)']\nrun = 'test ! -e broken'\nmax_tries = 9\n"


def test_each_change_is_told_once_with_its_details(project):
    project.campaign(
        """
        [notify]
        command = '''
        echo "$OUTLAST_EVENT $OUTLAST_CELL" >> told
        test "$(tee -a details)" = "$OUTLAST_DETAILS"
        '''
        on = ["recovered", "finished"]
    """
        + JOB
        + "retries = 1"
    )
    broken = project.write("broken")
    project.sweep(75)
    project.sweep(75)
    broken.unlink()
    project.sweep()
    project.sweep()
    assert project.lines("told") == ["finished ", "finished ", "recovered a[x=$(touch planted)]", "finished "]
    details = [json.loads(line) for line in project.lines("details")]
    assert [each.get("exit") for each in details] == [75, 75, None, 0]
    assert details[2]["params"] == {"x": "$(touch planted)"} and not (project.root / "planted").exists()


def test_a_pass_on_a_quiet_retry_is_no_news(project):
    project.campaign("notify.command = 'touch told'\njobs.a = { run = '! mkdir tried', retries = 1 }")
    project.sweep()
    assert not (project.root / "told").exists()


def test_a_command_that_fails_or_hangs_harms_nothing(project):
    project.campaign(
        "[notify]\ntimeout = 0.3\ncommand = '[ -e broken ] || sleep 300; echo no route >&2; false'\n" + JOB
    )
    broken = project.write("broken")
    assert "`failed` failed with exit status 1: no route" in project.sweep(75).out
    broken.unlink()
    assert "`recovered` took too long" in project.sweep().out


def test_what_a_killed_runner_had_not_told_the_next_one_does(project):
    project.campaign(f"notify.command = 'echo >> begun; {HOLD}; echo \"$OUTLAST_MESSAGE\" >> told'\n" + JOB)
    project.write("broken")
    runner = project.start_outlast("run")
    project.await_lines("begun")
    project.stop(runner, signal.SIGKILL)
    project.write("go")
    project.sweep(75)
    assert project.lines("told") == ["a[x=$(touch planted)] failed: exit status 1"]
