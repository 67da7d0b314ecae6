import subprocess
import sys

# The child gets to its first step only once its parent has gone.
LATE_CHILD = """
import os, time
from outlast._system import processes
parent, prepare = os.getpid(), processes.exit_with_us()
if not os.fork():
    while os.getppid() == parent:
        time.sleep(0.01)
    print("orphaned", flush=True)
    prepare()
    print("went on")
"""


def test_a_child_whose_parent_died_during_the_fork_does_not_go_on():
    ran = subprocess.run([sys.executable, "-c", LATE_CHILD], stdout=subprocess.PIPE, text=True, timeout=60)
    assert ran.stdout == "orphaned\n"
