"""Code that stops what start-up began acts once, after the last test, however many workers come and go."""

import shutil
import socket
import subprocess

import pytest

from pytest_plugin.support import ONE, THREAD, TWO, totals

HEAD = "import atexit, functools, os, pathlib, pytest, shutil, subprocess, tempfile, time\n"
UP = "def pytest_sessionstart(): os.makedirs('server', exist_ok=True); open('server/up', 'w').close()\n"
TESTS = """
    @pytest.mark.parametrize("i", range(5))
    def test_it(i): assert os.path.exists("server/up") and i != 1
"""
STOPS = {
    "removal": "def pytest_sessionfinish(): os.remove('server/up')",
    "tree": "def pytest_unconfigure(): shutil.rmtree('server')",
    "rename": "def pytest_sessionfinish(): pathlib.Path('server/up').rename('server/down')",
    "folder's rename": "def pytest_sessionfinish(): os.rename('server', 'old')",
    "command": "def pytest_sessionfinish():\n    subprocess.run('rm server/up', shell=True, check=True)\n"
    "    while os.path.exists('server/up'): time.sleep(0.1)",
    "system": "def pytest_terminal_summary(): assert os.system('rm server/up') == 0",
    "held function": "def pytest_configure(config): config.add_cleanup(functools.partial(os.remove, 'server/up'))",
    "exit handler": "atexit.register(os.remove, 'server/up')",
    "finaliser": "class Server:\n    def __del__(self): self.stop('server/up')\n"
    "server = Server(); server.stop = os.unlink",
    "thread": "import concurrent.futures as f\ndef pytest_sessionfinish():\n"
    "    with f.ThreadPoolExecutor() as pool: pool.submit(os.remove, 'server/up').result()",
    "after asking": "def pytest_sessionfinish(session):\n"
    "    getattr(session.config, 'workerinput', None); shutil.rmtree('server')",
    "only after a failure": "def pytest_sessionfinish(exitstatus):\n    if exitstatus: shutil.rmtree('server')",
}


@pytest.mark.parametrize("start", ["fork", "preload"])
@pytest.mark.parametrize("kind", STOPS)
def test_a_server_is_stopped_after_the_last_test(suite, kind, start):
    suite.write("conftest.py", HEAD + UP + STOPS[kind])
    suite.tests(TESTS)
    ran = suite.pytest(ONE, "--outlast-batch-size=2", f"--outlast-start={start}")
    assert totals(ran) == "1 failed, 4 passed" and ran.code == 1
    assert not (suite.root / "server/up").exists() and "Traceback" not in ran.out


def test_a_server_gets_its_signal_once(suite):
    suite.write(
        "conftest.py", "import os\ndef pytest_sessionfinish(): os.kill(int(os.environ['SERVER']), 15)"
    )
    suite.tests("""
        import psutil
        @pytest.mark.parametrize("i", range(3))
        def test_it(i): assert psutil.Process(int(os.environ["SERVER"])).status() != "zombie"
    """)
    with subprocess.Popen(["sleep", "100"]) as server:
        try:
            suite.env["SERVER"] = str(server.pid)
            assert suite.pytest(ONE, "--outlast-recycle=always").code == 0 and server.wait(10) == -15
        finally:
            server.kill()


@pytest.mark.parametrize(
    "client",
    ["Python", pytest.param("C", marks=pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc"))],
)
@pytest.mark.parametrize("when", ["True", "failures"])
def test_a_server_is_connected_to_once(suite, client, when):
    if client == "C":
        suite.compile(
            "client.so",
            """
            #include <arpa/inet.h>
            int call(int port) {
                struct sockaddr_in to = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
                return connect(socket(AF_INET, SOCK_STREAM, 0), (void *) &to, sizeof to);
            }""",
        )
    call = {
        "Python": "socket.create_connection(('127.0.0.1', PORT))",
        "C": "ctypes.CDLL('./client.so').call(PORT)",
    }
    with socket.create_server(("127.0.0.1", 0)) as server:
        suite.write(
            "conftest.py",
            f"import ctypes, socket\nPORT, failures = {server.getsockname()[1]}, []\n"
            "def pytest_runtest_logreport(report): failures.extend([1] if report.failed else [])\n"
            f"def pytest_sessionfinish():\n    if {when}: {call[client]}",
        )
        suite.tests("@pytest.mark.parametrize('i', range(3))\ndef test_it(i): assert i == 2")
        assert totals(suite.pytest(ONE)) == "2 failed, 1 passed"
        server.setblocking(False)
        server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            server.accept()


def test_what_only_a_worker_has_gathered_is_sent(suite):
    received = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        suite.write(
            "conftest.py",
            "import socket\nrows = []\ndef pytest_sessionfinish():\n"
            f"    if rows: socket.create_connection({server.getsockname()}).sendall(rows[0])",
        )
        suite.tests("import conftest\ndef test_a(): conftest.rows.append(b'row')\ndef test_b(): pass")
        assert suite.pytest(TWO).code == 0
        server.settimeout(10)
        with server.accept()[0] as connection:
            received.append(connection.recv(9))
    assert received == [b"row"]


def test_what_a_workers_own_start_up_began_is_stopped_too(suite):
    suite.env["TMPDIR"] = str(suite.write("tmp/keep").parent)
    suite.write(
        "conftest.py",
        HEAD + "child = subprocess.Popen(['sleep', '100'])\n"
        "folder, container = tempfile.mkdtemp(prefix='own-'), tempfile.mkdtemp(prefix='own-')\n"
        "def pytest_unconfigure():\n"
        "    child.terminate(); child.wait(); shutil.rmtree(folder); subprocess.run(['rmdir', container])",
    )
    suite.tests("@pytest.mark.parametrize('i', range(3))\ndef test_it(i): pass")
    ran = suite.pytest(ONE, "--outlast-recycle=always")
    assert ran.code == 0 and "leaked" not in ran.out and not list(suite.root.glob("tmp/own-*"))


def test_what_is_removed_only_after_a_pass_stays_after_a_failure(suite):
    suite.write(
        "conftest.py",
        HEAD + UP + "def pytest_sessionfinish(exitstatus): exitstatus or shutil.rmtree('server')",
    )
    suite.tests(TESTS)
    assert suite.pytest(ONE).code == 1 and (suite.root / "server/up").exists()


def test_a_hook_that_waits_for_a_thread_holds_no_worker(suite):
    suite.write(
        "conftest.py",
        THREAD + "import socketserver\n"
        "server = socketserver.TCPServer(('127.0.0.1', 0), socketserver.BaseRequestHandler)\n"
        "threading.Thread(target=server.serve_forever, args=[0.01]).start()\n"
        "def pytest_unconfigure(): server.shutdown()",
    )
    suite.tests("def test_it(): pass")
    assert suite.pytest(ONE).code == 0


def test_the_probe_reaches_nothing_that_the_main_process_shares(suite):
    suite.write(
        "conftest.py",
        """
        import multiprocessing, os, spy
        stops, (read, write) = multiprocessing.Value("i"), os.pipe()
        def pytest_unconfigure(config):
            stops.value += 1
            os.write(write, b".")
            spy.log("stops", [stops.value, len(os.read(read, 9))])
    """,
    )
    suite.tests("def test_it(): pass")
    assert suite.pytest(ONE).code == 0 and suite.values("stops") == [[1, 1]]


def test_what_closing_code_prints_is_shown_once(suite):
    suite.write(
        "conftest.py",
        """
        import atexit, sys
        atexit.register(print, "by" + "e")
        def pytest_unconfigure(): print("so" + " long", file=sys.stderr)
        def pytest_terminal_summary(terminalreporter): terminalreporter.write_line("sum" + "med up")
    """,
    )
    suite.tests("def test_a(): pass\ndef test_b(): pass")
    ran = suite.pytest(TWO)
    assert [ran.out.count(words) for words in ("bye", "so long", "summed up")] == [1, 1, 1]
