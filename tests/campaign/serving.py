"""A campaign with services, for every back end."""

import json
import shutil

import pytest

needs_redis = pytest.mark.skipif(not shutil.which("redis-cli"), reason="needs redis-server and redis-tools")

SERVING = """
    [defaults]
    partition = "there"
    workdir = "$OUTLAST_TMP"
    services.db.command = 'redis-server --bind 127.0.0.1 --port $OUTLAST_PORT_DB --save ""'
    [jobs.own]
    matrix.n = [1, 2]
    setup = 'redis-cli -p $OUTLAST_PORT_DB setrange key 30000000 $n'
    run = '''
    redis-cli -p $OUTLAST_PORT_DB eval "for i=1,2e7 do end" 0
    redis-cli -p $OUTLAST_PORT_DB getrange key -1 -1 | grep -x $n
    '''
    teardown = 'redis-cli -p $OUTLAST_PORT_DB shutdown'
    [jobs.crash]
    run = 'redis-cli -p $OUTLAST_PORT_DB shutdown; sleep 600'
    [jobs.slow]
    services.db = { command = 'sleep 1.5; touch up; exec sleep 600', ready = '[ -e up ]' }
    run = 'true'
    timeout = 1
"""


def check_serving(project):
    project.sweep(75)
    cells = project.cells()
    assert [cell["state"] for cell in cells.values()] == ["passed", "passed", "failed", "passed"], json.dumps(
        cells
    )
    measured = {name: each["median"] for name, each in cells["own[n=1]"]["metrics"].items()}
    assert measured["db_cpu_time"] > 0 and measured["db_peak_memory"] > 30e6
    assert cells["crash"]["reason"].startswith("service db ended with exit status 0 during the run")
    assert "bye bye" in cells["crash"]["reason"]
