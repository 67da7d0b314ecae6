"""What C code and children look for and connect to, of which Python hears nothing."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig

from outlast._pytest.inputs import native_connections
from pytest_plugin.affected import WHY, listed, reasons
from pytest_plugin.support import ONE

PYTHON_H = f"-I{sysconfig.get_path('include')}"
FINDER = """
#include <Python.h>
#include <unistd.h>
static PyObject *exists(PyObject *self, PyObject *name) { return PyBool_FromLong(!access(PyUnicode_AsUTF8(name), 0)); }
static PyMethodDef methods[] = {{"exists", exists, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "finder", 0, -1, methods};
PyObject *PyInit_finder(void) { return PyModule_Create(&module); }
"""
DRIVER = """
#include <arpa/inet.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>
int by_port(int port) {
    struct sockaddr_in to = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0), failed = connect(fd, (void *)&to, sizeof to);
    close(fd);
    return failed;
}
int by_path(char *path) {
    struct sockaddr_un to = {AF_UNIX};
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    strcpy(to.sun_path, path);
    return connect(fd, (void *)&to, sizeof to) ? -1 : fd;
}
"""


def write_tests(suite, **bodies):
    for name, body in bodies.items():
        suite.tests(f"def test_{name}(request):\n    {body}", f"test_{name}.py")


def test_a_file_that_comes_or_goes_runs_those_that_can_have_looked_for_it(suite):
    suite.compile("finder.so", FINDER, PYTHON_H)
    suite.write("../far/mesh", "1")
    suite.write("../far.txt", "1")
    suite.write("run.sh", "#!/bin/sh\ntrue").chmod(0o755)
    for name, target in {"data": "../far", "link.txt": "../far.txt", "up": "..", "loop": "loop"}.items():
        (suite.root / name).symlink_to(target)
    write_tests(
        suite,
        native="import finder; assert not finder.exists('flag') and finder.exists('data/mesh')",
        child="assert not os.system('./run.sh && grep -q 1 data/mesh && grep -q 1 link.txt')",
        python="import json, hashlib, ctypes",
    )
    first = suite.pytest(WHY, ONE)
    suite.write(".lib.py.swp", "")
    assert (first.code, listed(suite)) == (0, {}), first

    suite.write("package/new.py", "")
    assert set(listed(suite)) == {"child"}
    shutil.rmtree(suite.root / "package")
    for name in ("data/mesh", "link.txt"):
        (suite.root / name).write_text("2")
        assert listed(suite) == {"child": f"{name} changed"}
        (suite.root / name).write_text("1")
    (suite.root / "run.sh").chmod(0o644)
    assert "run.sh changed" in listed(suite)["child"]
    (suite.root / "run.sh").chmod(0o755)

    suite.write("flag", "")
    ran = suite.pytest(WHY, ONE)
    assert (ran.code, set(reasons(ran))) == (1, {"native", "child"})
    assert reasons(ran)["native"] == "flag has appeared, and native code may have looked for it"


def test_an_extension_that_collection_imports_concerns_every_test(suite):
    suite.compile("finder.so", FINDER, PYTHON_H)
    suite.tests("import finder\ndef test_a(): pass", "test_a.py")
    write_tests(suite, b="import finder; assert not finder.exists('flag'); open('made', 'w').close()")
    assert suite.pytest(WHY, ONE).code == 0
    suite.tests("def test_c(): pass", "test_c.py")
    assert set(listed(suite)) == {"c"}
    assert "finder.so is no longer loaded" in listed(suite, "test_b.py")["b"]
    suite.write("flag", "")
    assert set(listed(suite)) == {"a", "b", "c"}


def test_connections_and_git_make_their_tests_run_always(suite, tmp_path_factory):
    del suite.env["PYTEST_ADDOPTS"]
    suite.compile("libdriver.so", DRIVER)
    suite.compile("finder.so", FINDER, PYTHON_H)
    subprocess.run(["git", "init", "-q"], cwd=suite.root, check=True)
    path = os.fsencode(tmp_path_factory.mktemp("s") / "db")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_server(path, family=socket.AF_UNIX),
    ):
        port, driver = server.getsockname()[1], "import ctypes; driver = ctypes.CDLL('./libdriver.so')\n    "
        write_tests(
            suite,
            brief=f"{driver}assert not driver.by_port({port})",
            local=f"{driver}fd = driver.by_path({path}); request.addfinalizer(lambda: os.close(fd))",
            child=f"assert not os.system('bash -c \": </dev/tcp/127.0.0.1/{port}\"')",
            git="assert not os.system('git symbolic-ref HEAD')",
            numeric="import finder",
        )
        assert suite.pytest(WHY, ONE).code == 0
    found = listed(suite)
    assert set(found) == {"brief", "local", "child", "git"}
    assert found["brief"].startswith("test_brief may have made a connection through `libdriver.so`")
    assert found["child"].startswith("test_child may have made a connection through `children`")
    assert found["local"] == f"test_local talks to {path.decode()}"


def test_a_skip_for_a_server_that_was_down_at_import_is_not_reused(suite):
    suite.compile("libdriver.so", DRIVER)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        is_down = f"ctypes.CDLL('./libdriver.so').by_port({server.getsockname()[1]}) != 0"
        suite.tests(f"import ctypes\n@pytest.mark.skipif({is_down}, reason='down')\ndef test_a(): assert 0")
        first = suite.pytest(WHY, ONE)
        server.listen()
        assert (first.code, suite.pytest(WHY, ONE).code) == (0, 1)
    assert "as it is imported, may have made a connection through `libdriver.so`" in first.out


def test_numpy_and_scipy_are_no_suspects_but_a_driver_is(suite):
    script = (
        "import ctypes, hashlib, sqlite3, ssl, uuid, numpy, scipy.linalg, scipy.sparse.csgraph\n"
        f"from {native_connections.__name__} import NativeConnections as Native\n"
        "print(Native([]).suspect(True, False)); ctypes.CDLL('./libdriver.so')\n"
        "print(Native([]).suspect(True, False), Native(['libdriver*', 'children']).suspect(True, True))"
    )
    suite.compile("libdriver.so", DRIVER)
    said = subprocess.check_output([sys.executable, "-c", script], cwd=suite.root, text=True)
    assert said.split() == ["None", "libdriver.so", "None"]
