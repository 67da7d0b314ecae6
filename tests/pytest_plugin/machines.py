"""Machines that are only a variable, for runs on several."""

import contextlib
import signal

import psutil

# In a miniature suite: returns once every machine is in a test, so that none can have done all the work alone.
MEET = """
    MACHINE = os.environ.get("MACHINE") or os.environ.get("SLURMD_NODENAME")
    def meet(machines=2):
        spy.log("on", MACHINE)
        spy.until(lambda: len({entry[1] for entry in spy.logged("on")}) >= machines)
"""


def remotes(names, jobs=1):
    return [*(f"--outlast-remote=env MACHINE={name}" for name in names), f"--outlast-jobs={jobs}"]


def processes_on(suite, name):
    """The suite's own processes on that machine, parents first."""
    found = []
    for process in suite.leftovers():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("MACHINE") == name:
                found.append((len(process.parents()), process.pid, process))
    return [process for *_, process in sorted(found)]


def send(processes, *signals):
    for number in signals:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def switch_off(suite, name):
    """As a loss of power does: nothing there gets to react."""
    send(processes_on(suite, name), signal.SIGSTOP)
    send(processes_on(suite, name), signal.SIGKILL)


def machine_of(suite, name):
    return suite.testcase(name).find("properties/property[@name='outlast.machine']").get("value")
