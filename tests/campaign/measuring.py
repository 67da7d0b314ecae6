"""Jobs that measure, and what must hold of them on any partition."""

import os
import socket

# Its server answers when it finds a file `ask`.
AROUND = """
    matrix.fails = ["nothing", "setup", "run", "slow", "teardown"]
    setup = '''
    test -z "$(ls -A "$OUTLAST_TMP")"; echo "setup ERROR"; sleep 0.3; cd "$OUTLAST_TMP"
    (while sleep 0.02; do if [ -e ask ]; then echo served > answer; rm ask; fi; done) &
    test "$fails" != setup
    '''
    run = '''
    cd "$OUTLAST_TMP"; touch ask; until [ -s answer ]; do sleep 0.02; done
    test "$fails" != run; [ "$fails" != slow ] || sleep 300
    '''
    teardown = 'echo "$fails" >> torn; test -d "$OUTLAST_TMP"; echo "teardown ERROR"; test "$fails" != teardown'
    reject = "ERROR"
    timeout = 4
"""
HUNGRY = """
    run = '''python -Sc 'import time
    kept = b"x" * 80_000_000
    while time.process_time() < 0.2: pass
    time.sleep(0.2)'
    '''
    metrics = { wall_time = {}, cpu_time = {}, peak_memory = {} }
"""


def check_around(project):
    project.sweep(75)
    cells = {cell["params"]["fails"]: cell for cell in project.cells("--select", "a").values()}
    assert {fails: cell["reason"] for fails, cell in cells.items()} == {
        "nothing": None,
        "setup": "setup: exit status 1",
        "run": "exit status 1",
        "slow": "timeout after 4s",
        "teardown": "teardown: exit status 1",
    }
    assert sorted(project.lines("torn")) == sorted(cells)
    assert "setup ERROR\nteardown ERROR" in project.expect(0, "logs", "a[fails=setup]").out
    assert not list(project.root.glob(".outlast/attempts/0/*.tmp"))


def check_hungry(cell):
    wall, cpu, peak = (each["median"] for each in cell["metrics"].values())
    assert 0.18 <= cpu <= wall - 0.15 and 80e6 < peak < 110e6
    (attempt,) = cell["attempts"]
    assert (attempt["host"], attempt["kernel"]) == (socket.gethostname(), os.uname().release)
    assert attempt["cpu_model"] and attempt["load"] >= 0 and attempt["peak_memory"] == peak
    return attempt["cpu_model"]
