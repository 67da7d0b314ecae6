"""Real relays, supervisors and agents, with no pytest in them."""

import os
import signal
import sys
import time

import psutil
import pytest

from harness import PATIENCE, wait_until
from outlast._remote import engines
from outlast._remote.client import Agents, Answered, Ended, Printed, Received
from outlast._remote.data import Codec

# It runs each message as a statement.
AGENT = """
import os, signal, subprocess, sys, time
from outlast._remote.connection import Connection
from outlast._remote.data import Codec
line = Connection(Codec())
while True:
    for statement in line.receive(1):
        exec(statement)
"""
LEAK = "subprocess.Popen(['sleep', '600'], start_new_session=True); line.send(os.getppid())"


class Caller:
    def __init__(self, project, lost_after):
        self.project, self.agents, self.events = project, Agents(Codec(), lost_after, 1), []

    def start(self, *prefix, folder="."):
        engine = engines.prefix(prefix, sys.executable)
        self.agents.start(0, engine, ["-c", AGENT], str(self.project.root / folder), {"GIVEN": "yes"})

    def send(self, statement):
        self.agents.send(0, statement)

    def next(self, kind):
        give_up = time.monotonic() + PATIENCE
        while not (found := [event for event in self.events if isinstance(event, kind)]):
            assert time.monotonic() < give_up and not any(isinstance(each, Ended) for each in self.events)
            self.events += [event for _, event in self.agents.receive(0.1)]
        self.events.remove(found[0])
        return found[0]


@pytest.fixture
def caller(project, monkeypatch, request):
    monkeypatch.setenv("TEST_PROJECT", project.env["TEST_PROJECT"])
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    caller = Caller(project, getattr(request, "param", 60))
    yield caller
    caller.agents.close()
    assert not project.leftovers()


def test_an_agent_answers_through_chatter_and_may_print_and_read(caller):
    caller.start("sh", "-c", 'printf "Welcome\\nquota: 9"; exec "$@"', "--")
    caller.send(
        "print('@outlast:', repr(sys.stdin.read()), flush=True); line.send((os.environ['GIVEN'], os.getcwd()))"
    )
    assert caller.next(Answered).name
    assert caller.next(Received).message == ("yes", str(caller.project.root))
    caller.send(f"line.send({'é' * 300_000!r} * 2); sys.exit()")
    assert caller.next(Received).message == "é" * 600_000
    assert caller.next(Ended).well
    assert "".join(each.text for each in caller.events if each.by_engine is False) == "@outlast: ''\n"


@pytest.mark.parametrize(
    ("prefix", "words"),
    [
        (["sh", "-c", "sleep 600 & echo no route >&2; exit 255"], "sh ended with exit status 255\nno route"),
        (["no-such-engine"], "cannot run no-such-engine"),
        (["sh", "-c", 'exec "$@" < /dev/null', "--"], "as `docker exec -i` does"),
        (["sh", "-c", "exec >&-; sleep 600"], "sh ended with SIGTERM"),
        (["env", "PYTHONPATH=older"], "it has outlast 0.0.1, not"),
        ([], "it has no folder"),
    ],
)
def test_a_machine_that_cannot_start_says_why(caller, monkeypatch, prefix, words):
    older = caller.project.write("older/sitecustomize.py", "import outlast; outlast.__version__ = '0.0.1'")
    caller.start(*(word.replace("older", str(older.parent)) for word in prefix), folder="nowhere")
    ended = caller.next(Ended)
    assert not ended.well and words in ended.why


def test_what_is_no_message_ends_the_machine(caller):
    caller.start()
    caller.send(
        "import pickle; line._write(0, pickle.dumps(os.getpid, 2).replace(b'\\n', b' ')); line.send(1)"
    )
    assert "no message" in caller.next(Ended).why
    assert not any(isinstance(event, Received) for event in caller.events)


@pytest.mark.parametrize("caller", [1.5], indirect=True)
def test_a_busy_agent_and_caller_are_not_lost_but_a_stuck_agent_is(caller):
    caller.start()
    caller.send("line.busy(); time.sleep(2); line.send('done')")
    time.sleep(2)
    assert caller.next(Received).message == "done"
    caller.send(f"{LEAK}; line.receive(0); os.kill(os.getpid(), signal.SIGSTOP)")
    assert "silent for 1.5" in caller.next(Ended).why
    wait_until(lambda: len(caller.project.leftovers()) == 1)  # the relay


@pytest.mark.parametrize("caller", [1.5], indirect=True)
def test_an_agent_that_is_cut_off_ends_itself(caller):
    caller.start()
    caller.send(LEAK)
    relay = psutil.Process(caller.next(Received).message).parent()
    relay.suspend()
    wait_until(lambda: caller.project.leftovers() == [relay])
    relay.resume()
    assert "heard nothing" in caller.next(Ended).why


def test_the_relays_death_is_every_machines_end(caller):
    caller.start()
    caller.send(LEAK)
    psutil.Process(caller.next(Received).message).parent().kill()
    assert "relay" in caller.next(Ended).why
    wait_until(lambda: not caller.project.leftovers(), 5)


@pytest.mark.parametrize("relay_is_stopped", [False, True])
def test_a_killed_caller_leaves_neither_an_agent_nor_a_queued_engine(project, relay_is_stopped):
    stubborn = f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {LEAK}; time.sleep(600)"
    project.write(
        "caller.py",
        f"""
        import os, sys, time
        from outlast._remote import client, data, engines
        agents = client.Agents(data.Codec(), 60, 2)
        for number, prefix in enumerate([["sh", "-c", "trap '' TERM; sleep 600; true"], []]):
            agents.start(number, engines.prefix(prefix, sys.executable), ["-c", {AGENT!r}], ".", {{}})
        agents.send(1, {stubborn!r})
        while not any(isinstance(event, client.Received) for _, event in agents.receive(1)): pass
        print("ready", flush=True)
        time.sleep(600)
        """,
    )
    process = project.start(sys.executable, "caller.py")
    wait_until(lambda: "ready" in project.output(process))
    assert len(project.leftovers()) == 7
    if relay_is_stopped:
        psutil.Process(process.pid).children()[0].suspend()
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not project.leftovers(), 5)


def test_an_engines_remarks_arrive_while_it_waits(caller):
    caller.start("sh", "-c", "echo queued >&2; sleep 600")
    assert caller.next(Printed) == ("queued\n", True)
