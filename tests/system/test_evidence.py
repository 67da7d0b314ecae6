import subprocess
import sys

import psutil
import pytest

from outlast._system import evidence, oom
from outlast._system.evidence import shorten_stacks

PY_SPY = """\
Process 7: python -m pytest
Python v3.11.2 (/usr/bin/python3.11)

Thread 7 (idle): "MainThread"
    read (libc.so.6)
    test_it (test_it.py:3)
    pytest_pyfunc_call (_pytest/python.py:194)
    main (app.py:1)
"""
PYSTACK = """\
Traceback for thread 7 (python) [] (most recent call last):
    (Python) File "/lib/_pytest/python.py", line 194, in pytest_pyfunc_call
        result = testfunction(**testargs)
    (Python) File "test_it.py", line 3, in test_it
        file.read()
    (C) File "/usr/bin/python3.11", line 0, in ??? (/usr/bin/python3.11)
    (C) File "read.c", line 26, in read (libc.so.6)

Traceback for thread 8 (python) [] (most recent call last):
    (C) File "???", line 0, in blas_thread_server (libopenblas.so)

Traceback for thread 9 (python) [] (most recent call last):
    (C) File "???", line 0, in blas_thread_server (libopenblas.so)
"""


def test_both_tools_stacks_are_innermost_first_and_without_pytests_frames():
    assert shorten_stacks(PY_SPY).splitlines() == [
        '  Thread 7 (idle): "MainThread"',
        "    read (libc.so.6)",
        "    test_it (test_it.py:3)",
    ]
    assert shorten_stacks(PYSTACK).splitlines() == [
        "  Thread 7 (python) []",
        '    (C) File "read.c", line 26, in read (libc.so.6)',
        '    (Python) File "test_it.py", line 3, in test_it',
        "  Thread 8 (python) [], and 1 more alike",
        '    (C) File "???", line 0, in blas_thread_server (libopenblas.so)',
    ]


@pytest.mark.processes
@pytest.mark.parametrize(
    ("script", "words"),
    [
        (
            f"case $* in *native*) echo 'Error: cannot merge' ;; *) echo '{PY_SPY}' ;; esac",
            "test_it (test_it.py:3)",
        ),
        ("echo 'Process 7: python'; echo 'Permission Denied'", "could not read pid {pid}: Permission Denied"),
        ("exec sleep 600", "it did not finish in time"),
    ],
    ids=["no native frames", "no right", "stuck"],
)
def test_a_tool_in_trouble_gives_what_it_can(tmp_path, monkeypatch, script, words):
    (tool := tmp_path / "py-spy").write_text(f"#!/bin/sh\n{script}")
    tool.chmod(0o755)
    monkeypatch.setattr(evidence, "_find_tool", lambda: str(tool))
    monkeypatch.setattr(evidence, "PATIENCE", 0.1 if "sleep" in script else 60)
    with subprocess.Popen([sys.executable, "-Sc", "open(0).read()"], stdin=subprocess.PIPE) as python:
        text = evidence.Evidence([psutil.Process(python.pid)]).wait()
    assert words.format(pid=python.pid) in text


@pytest.mark.parametrize(
    ("cgroup", "file", "count"),
    [
        ("0::/job/step\n", "job/step/memory.events", 3),
        ("0::/job/step\n", "job/memory.events", 3),
        ("0::/\n", "memory.events", 3),
        ("4:memory:/job\n0::/\n", "memory/job/memory.oom_control", 3),
        ("4:memory:/docker/abc\n", "memory/memory.oom_control", 3),
        ("0::/job\n", "other/memory.events", 9),
    ],
)
def test_oom_kills_are_counted_in_the_nearest_cgroup(tmp_path, cgroup, file, count):
    texts = {
        "proc/self/cgroup": cgroup,
        "proc/vmstat": "pgfault 1\noom_kill 9\n",
        f"sys/fs/cgroup/{file}": "oom_kill_disable 0\noom 5\noom_kill 3\n",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert oom.kills(str(tmp_path)) == count
