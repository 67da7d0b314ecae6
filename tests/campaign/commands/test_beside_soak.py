"""`prune` and `bisect`, while another process soaks."""

import signal
from pathlib import Path

import pytest

from campaign.support import FOLLOWING, runs
from harness import wait_until


@pytest.fixture
def history(project, upstream):
    project.campaign(FOLLOWING, slots=2)
    return [upstream.commit(quality=quality) for quality in ["good"] * 3 + ["bad"] * 3]


def test_prune_removes_old_logs_and_the_soak_goes_on(project, history):
    project.expect(1, "soak", "--rounds", "1")
    old = [Path(each["log"]) for cell in project.cells().values() for each in cell["attempts"]]
    project.write("hold")
    soak = project.start_outlast("soak", "--rounds", "2")
    project.await_lines("ran", 4)
    assert "Removed 3 logs" in project.expect(0, "prune", "--keep", "0").out
    assert not any(map(Path.exists, old)) and project.folders("checkouts") == [history[-1]]
    (project.root / "hold").unlink()
    assert "2 passed" in project.finish(soak).out


def test_the_soak_bisects_for_another_process(project, history):
    soak = project.start_outlast("soak")
    project.await_lines("ran", 2)
    assert "no commit" in project.expect(2, "bisect", "stress[plan=b]", "--good", "nonsense").out
    out = project.expect(0, "bisect", "stress[plan=b]", "--good", history[0]).out
    assert f"first bad commit: {history[3]}" in out and f"run at {history[0][:10]}" in out
    assert f"commit {history[3][:10]}" in project.expect(0, "status").out
    done = len(runs(project))
    wait_until(lambda: ("b", history[-1]) in runs(project)[done:])
    project.edit("sleep 0.05", "sleep 0.06")
    assert "restart it" in project.expect(2, "bisect", "stress[plan=b]", "--good", history[0]).out
    project.stop(soak, signal.SIGTERM)
    assert project.folders("requests") == []


def test_a_bisection_goes_on_by_itself_when_the_soak_dies(project, history):
    project.write(f"hold-{history[0]}")
    soak = project.start_outlast("soak")
    project.await_lines("ran", 2)
    bisect = project.start_outlast("bisect", "stress[plan=b]", "--good", history[0])
    wait_until(lambda: ("b", history[0]) in runs(project))
    soak.kill()
    (project.root / f"hold-{history[0]}").unlink()
    ran = project.finish(bisect)
    assert ran.code == 0 and history[3] in ran.out, ran


def test_a_sweep_takes_no_requests(project, history):
    project.write("hold")
    sweep = project.start_outlast("run")
    project.await_lines("ran")
    project.expect(3, "bisect", "stress[plan=b]", "--good", history[0])
    project.stop(sweep, signal.SIGTERM)
