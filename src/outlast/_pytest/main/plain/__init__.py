"""`--outlast-jobs 1 --outlast-recycle never`: the tests run in the process that collected them, as under plain pytest.

Before the session starts, the user's process forks a watcher, and that forks the process that goes on as pytest. If a
test kills that one or runs out of time, the watcher forks another. It starts the session again, takes the results so
far from a tape, and runs the remaining tests in workers.
"""
