"""A plugin that is written for xdist hears from outlast what it would hear from xdist."""

import pytest

from pytest_plugin.support import TWO

PLUGIN = """
    import pytest, spy
    optional = pytest.hookimpl(optionalhook=True)

    class Controller:
        seen = []
        @optional
        def pytest_xdist_setupnodes(self, specs): spy.log("specs", len(specs))
        @optional
        def pytest_xdist_newgateway(self, gateway): spy.log("gateway", gateway.id)
        @optional
        def pytest_configure_node(self, node): node.workerinput["word"] = "hello"
        @optional
        def pytest_testnodeready(self, node): spy.log("ready", node.gateway.id)
        @optional
        def pytest_xdist_node_collection_finished(self, ids): spy.log("ids", len(ids))
        @optional
        def pytest_handlecrashitem(self, crashitem): spy.log("crashed", crashitem)
        @optional
        def pytest_testnodedown(self, node, error):
            spy.log("down", bool(error))
            self.seen += getattr(node, "workeroutput", {}).get("seen", [])
        def pytest_runtest_logreport(self, report):
            if report.when == "call" and report.passed: spy.log("report", report.node.gateway.id)
        def pytest_sessionfinish(self, session):
            spy.log("total", sorted(self.seen))
            session.exitstatus = 7

    class Worker:
        def __init__(self, config): self.word = config.workerinput["word"]
        def pytest_sessionstart(self): self.seen = []
        def pytest_runtest_call(self, item): self.seen.append(f"{self.word} {item.name}")
        def pytest_sessionfinish(self, session): session.config.workeroutput["seen"] = self.seen

    def pytest_configure(config):
        config.pluginmanager.register(Worker(config) if hasattr(config, "workerinput") else Controller())
"""
WAYS = {
    "xdist itself": ["-p", "xdist", "-n2"],
    "beside xdist": ["-p", "xdist", "-n2", "--outlast"],
    "recycled": [TWO, "--outlast-recycle=always"],
    "spawned": [TWO, "--outlast-start=spawn"],
    "forked": [TWO, "--outlast-start=fork"],
}


@pytest.mark.parametrize("way", WAYS)
def test_it_gathers_in_workers_and_judges_in_the_controller(suite, way):
    suite.write("conftest.py", PLUGIN)
    suite.tests("@pytest.mark.parametrize('i', range(3))\ndef test_it(i): pass")
    ran = suite.pytest(*WAYS[way])
    assert ran.code == 7 and suite.values("total") == [[f"hello test_it[{i}]" for i in range(3)]]
    assert len(suite.values("report")) == 3 and set(suite.values("report")) <= {"gw0", "gw1"}
    workers = len(suite.values("gateway"))
    assert suite.values("specs") == [2] and sorted(suite.values("ready")) == sorted(suite.values("gateway"))
    assert suite.values("ids") == [3] * workers and suite.values("down") == [False] * workers
    assert ("conftest asks whether it is in a worker" in ran.out) == (way in ("beside xdist", "recycled"))


@pytest.mark.parametrize("way", ["xdist itself", "recycled"])
def test_it_hears_of_a_crash(suite, way):
    suite.write("conftest.py", PLUGIN)
    suite.tests("def test_crash(): os._exit(1)\ndef test_fine(): pass")
    suite.pytest(*WAYS[way])
    assert suite.values("crashed") == ["test_it.py::test_crash"] and suite.values("down").count(True) == 1


def test_an_error_in_a_nodes_hook_fails_the_run_and_loses_no_result(suite):
    suite.write("conftest.py", "def pytest_testnodedown(): assert 0, 'over budget'")
    suite.tests("def test_a(): pass\ndef test_b(): pass")
    ran = suite.pytest("-p", "xdist", "--outlast-jobs=1", "--outlast-recycle=always")
    assert ran.code == 1 and "over budget" in ran.out and "2 passed" in ran.out


def test_a_scheduler_of_the_suites_own_keeps_its_scopes_together(suite):
    suite.write(
        "conftest.py",
        """
        from xdist.scheduler import LoadScopeScheduling
        class ByLetter(LoadScopeScheduling):
            def _split_scope(self, nodeid): return nodeid[-2]
        def pytest_xdist_make_scheduler(config, log): return ByLetter(config, log)
    """,
    )
    suite.tests("""
        @pytest.mark.parametrize("name", ["1a", "1b", "2a", "2b"])
        def test_it(name): spy.log("ran", name); spy.meet("both", 2)
    """)
    assert suite.pytest("-p", "xdist", "-n2", "--outlast").code == 0
    assert sorted(suite.by_worker("ran")) == [["1a", "2a"], ["1b", "2b"]]


def test_maxprocesses_caps_auto(suite):
    suite.tests("@pytest.mark.parametrize('i', range(4))\ndef test_it(i): pass")
    assert "1 worker, forked" in suite.pytest("-p", "xdist", "-nauto", "--maxprocesses=1", "--outlast").out
