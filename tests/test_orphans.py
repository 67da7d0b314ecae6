"""Nothing survives, even where a watcher dies with its own watcher, or cannot adopt orphans."""

import contextlib
import signal
import subprocess
import sys

import psutil
import pytest

from campaign.conftest import project  # noqa: F401
from harness import SCRIPTS, skip_unless_in_ci, wait_until
from pytest_plugin.conftest import suite  # noqa: F401
from pytest_plugin.machines import send
from pytest_plugin.support import ONE, STARTS

# ruff: noqa: F811 (fixtures)
# Runs a command for which PR_SET_CHILD_SUBREAPER fails, as it does in some containers and under emulators.
NO_SUBREAPER = r"""
    #include <errno.h>
    #include <linux/filter.h>
    #include <linux/seccomp.h>
    #include <stddef.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int main(int count, char **words) {
        struct sock_filter rules[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_prctl, 0, 3),
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PR_SET_CHILD_SUBREAPER, 0, 1),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        };
        struct sock_fprog filter = {6, rules};
        if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) return 77;
        return prctl(PR_SET_CHILD_SUBREAPER, 1) ? execvp(words[1], words + 1) : 1;
    }
"""
LEAKING = """
    def test_it():
        subprocess.Popen(["sleep", "601"], start_new_session=True)
        if not os.fork():
            os.setsid(); time.sleep(600)
        spy.hold()
"""


def without_subreaper(project):
    program = project.root / "no-subreaper"
    subprocess.run(["gcc", "-o", program, project.write("filter.c", NO_SUBREAPER)], check=True)
    if project.run(program, "true").code == 77:
        skip_unless_in_ci("the kernel has no seccomp filters")
    return program


def kill_with_its_children(process):
    parent = psutil.Process(process.pid)
    # The parent dies last, since its death would wake the children, and they would clear up.
    send([*parent.children(), parent], signal.SIGSTOP, signal.SIGKILL)
    process.wait()


def commands(project):
    found = []
    for process in project.leftovers():
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(" ".join(process.cmdline()))
    return sorted(filter(None, found))


def test_the_kernel_ends_a_command_and_the_next_sweep_what_has_detached(project):
    project.campaign("""
        [jobs.a]
        setup = 'sleep 600 &'
        run = 'test ! -e up || exit 0; sleep 600 & setsid sh -c "echo > up; exec sleep 601" & wait'
    """)
    runner = project.start_outlast("run")
    project.await_lines("up")
    kill_with_its_children(runner)
    wait_until(lambda: commands(project) == ["sleep 601"], 5)
    bystander = project.start(
        "sleep", "602", env=project.env | {"OUTLAST_OUTPUT": f"{project.root}/elsewhere"}
    )
    assert "ending sleep 601" in project.sweep().out
    assert commands(project) == ["sleep 602"] and bystander.poll() is None


@pytest.mark.parametrize("end", ["true", "sleep 600"])
def test_a_commands_children_are_ended_where_they_cannot_be_adopted(project, end):
    run = f"(sleep 600 &); (setsid sleep 600 &); (env -i TEST_PROJECT=$TEST_PROJECT sleep 600 &); echo > up; {end}"
    project.campaign(f"jobs.a.run = '{run}'")
    runner = project.start(without_subreaper(project), SCRIPTS / "outlast", "run")
    project.await_lines("up")
    if end == "true":
        assert project.finish(runner).code == 0
    project.stop(runner)


@STARTS
def test_the_next_run_ends_what_a_killed_one_left_and_spares_a_live_one(suite, start):
    suite.env["TMPDIR"] = str(suite.root)
    suite.tests(LEAKING)
    suite.tests("def test_other(): pass", "other.py")
    killed = suite.start_held(ONE, start)
    assert "ending" not in suite.pytest(ONE, "other.py").out and "sleep 601" in commands(suite)
    kill_with_its_children(killed)
    wait_until(lambda: len(suite.leftovers()) == 2, 5)
    assert "ending sleep 601" in suite.pytest(ONE, "other.py").out
    assert not suite.leftovers() and not list(suite.root.glob("outlast-*"))


@pytest.mark.parametrize("killed", [False, True])
def test_a_tests_children_are_ended_where_they_cannot_be_adopted(suite, killed):
    suite.tests(LEAKING.replace("spy.hold()", "") + "    def test_next(): spy.hold()")
    suite.write("hold")
    run = suite.start(
        without_subreaper(suite),
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "outlast",
        "--outlast-recycle=always",
        ONE,
    )
    wait_until(lambda: suite.logged("holding"))
    run.kill() if killed else suite.release()
    assert killed or "leaked process: ended sleep 601" in suite.finish(run).out
    wait_until(lambda: not suite.leftovers(), 5)


def test_a_fork_that_is_to_outlive_its_parent_goes_on_if_it_was_stopped(project):
    script = (
        "import os, signal; from outlast._pytest.common.forking import fork\n"
        "os.waitpid(fork(lambda: signal.raise_signal(signal.SIGSTOP), outlives_us=True), os.WUNTRACED)"
    )
    assert project.run(sys.executable, "-c", script).code == 0
    wait_until(lambda: not project.leftovers(), 5)
