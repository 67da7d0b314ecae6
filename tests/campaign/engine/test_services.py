"""Services, and cores of their own, on this machine."""

import os
import signal
from unittest.mock import ANY

import pytest

from campaign.serving import SERVING, check_serving, needs_redis
from campaign.support import HOLD
from harness import wait_until
from outlast._campaign.backends.cores import Core, Cores, choose, read_cores

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
CPUS = "grep Cpus_allowed_list /proc/self/status | cut -f2"


@needs_redis
def test_each_run_has_a_redis_of_its_own(project):
    project.campaign("partitions.there.max_jobs = 4" + SERVING)
    check_serving(project)


def test_how_a_service_fails_a_run(project):
    project.campaign("""
        partitions.local.max_jobs = 6
        defaults = { run = 'echo >> "ran-$OUTLAST_CELL"' }
        jobs.early.services.s.command = 'echo no config >&2; exit 3'
        jobs.deaf.services.s = { command = 'echo waiting; exec sleep 600', timeout = 0.3 }
        jobs.stuck.services.s = { command = 'exec sleep 600', ready = 'sleep 600', timeout = 0.3 }
        jobs.wild.services.s.command = 'kill 0'
        [jobs.last-moment]
        services.s = { command = 'echo $$ > pid; exec sleep 600', ready = '[ -s pid ]' }
        run = 'kill -SEGV $(cat pid)'
        [jobs.ladder]
        services.s = { command = 'exec sleep 600', ready = 'true' }
        ladder = [{ timeout = 0.2, env.T = 600 }, { env.T = 0 }]
        run = 'sleep $T'
    """)
    project.sweep(75)
    assert {name: cell["reason"] for name, cell in project.cells().items()} == {
        "early": "service s ended with exit status 3 before it was ready: no config",
        "deaf": "service s was not ready after 0.3s: waiting",
        "stuck": "service s was not ready after 0.3s",
        "last-moment": "service s was killed by SIGSEGV during the run",
        "ladder": None,
        "wild": ANY,
    }
    assert project.states()["wild"] == "failed"
    assert not list(project.root.glob("ran-*")) and not project.leftovers()


def test_a_killed_runner_takes_its_services_along(project):
    project.campaign(f"""
        jobs.a.services.s = {{ command = 'trap "" TERM; sleep 600', ready = 'true' }}
        jobs.a.run = 'echo >> ran; {HOLD}'
    """)
    runner = project.start_outlast("run")
    project.await_lines("ran")
    project.stop(runner)


@needs_two_cpus
def test_other_commands_leave_a_cells_cores_and_come_back(project):
    project.campaign(f"""
        partitions.local.max_jobs = 3
        jobs.other.run = 'until [ -e end ]; do {CPUS} >> other; sleep 0.05; done'
        jobs.first.build = 'until [ -s other ]; do sleep 0.05; done'
        jobs.quiet = {{ needs = ["first"], cpus = 1, run = '{CPUS} > quiet; {HOLD}' }}
    """)
    both = sorted(os.sched_getaffinity(0))[:2]
    runner = project.start_outlast("run", preexec_fn=lambda: os.sched_setaffinity(0, both))
    project.await_lines("quiet")
    project.await_lines("other", len(project.lines("other")) + 2)
    assert [project.lines("other")[-1], *project.lines("quiet")] == list(map(str, both))
    project.write("go")
    wait_until(lambda: project.lines("other")[-1] == project.lines("other")[0])
    project.write("end")
    assert project.finish(runner).code == 0


@needs_two_cpus
def test_a_service_and_its_run_have_different_cores_and_too_many_fail(project):
    project.campaign(f"""
        [jobs.a]
        services.s = {{ command = '{CPUS} >> cores; exec sleep 600', ready = '[ -s cores ]', cpus = 1 }}
        cpus = 1
        run = '{CPUS} >> cores'
        [jobs.greedy]
        cpus = 100000
        run = 'true'
    """)
    assert "greedy  `cpus` takes 100,000 CPUs in all" in project.sweep(75).out
    assert len({int(line) for line in project.lines("cores")}) == 2


# Two NUMA nodes of two cores, each with two threads.
MACHINE = [Core(f"node{core // 2}", (core, core + 4)) for core in range(4)]


@pytest.mark.parametrize(
    ("count", "taken", "others", "wanted"),
    [
        (1, [], False, [(3, 7)]),
        (1, [3, 7], False, [(1, 5)]),
        (2, [3, 7], False, [(1, 5), (0, 4)]),
        (2, [3, 7, 0, 4], False, None),  # two are free, but on different nodes
        (3, [], False, [(3, 7), (2, 6), (1, 5)]),
        (2, [2, 6, 3, 7], True, None),
        (4, [], True, None),  # it waits for whole cores
        (5, [], False, [(7,), (3,), (6,), (2,), (5,)]),
    ],
)
def test_whole_cores_of_one_node_where_the_machine_has_them(count, taken, others, wanted):
    chosen = choose(MACHINE, taken, count, shares=False, others=others)
    assert (chosen and [core.threads for core in chosen]) == wanted


def test_a_claim_that_is_granted_while_all_are_being_cancelled_is_cancelled_too():
    cores = Cores()
    wants = {"running": {}, "whole": {"": len(os.sched_getaffinity(0))}, "behind": {}}
    _, whole, behind = (cores.claim(*each) for each in wants.items())
    assert not whole.decided.is_set() and not behind.decided.is_set()
    cores.cancel("whole")
    cores.cancel("behind")
    assert whole.is_cancelled and behind.is_cancelled


def test_by_hand_a_services_death_ends_only_the_run_and_an_interrupt_ends_the_service(project):
    project.campaign(f"""
        jobs.a.services.s = {{ command = '{HOLD}', ready = 'true' }}
        jobs.a.run = '[ ! -e hang ] || {{ echo >> ran; sleep 600; }}'
    """)
    project.sweep()
    project.write("again.sh", project.expect(0, "script", "a").out)
    project.write("hang")
    project.env["TMPDIR"] = str(project.root)
    interrupted = project.start("sh", "again.sh")
    # dash loses an interrupt that comes just as it starts a command.
    wait_until(lambda: project.is_running("sleep", "600"))
    os.killpg(interrupted.pid, signal.SIGINT)
    wait_until(lambda: not project.leftovers())
    caller = project.start("sh", "-c", "sh again.sh || echo the caller lives")
    project.await_lines("ran", 2)
    project.write("go")
    out = project.finish(caller).out
    assert "service s ended with exit status 0 during the run" in out and "the caller lives" in out


def test_the_topology_is_the_kernels(tmp_path):
    for core in MACHINE:
        for cpu in core.threads:
            (tmp_path / f"cpu{cpu}/{core.node}").mkdir(parents=True)
            (tmp_path / f"cpu{cpu}/topology").mkdir()
            (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{core.threads}\n")
    assert read_cores(range(8), tmp_path) == MACHINE
    assert read_cores([0, 9], tmp_path) == [Core("node0", (0,)), Core("", (9,))]
