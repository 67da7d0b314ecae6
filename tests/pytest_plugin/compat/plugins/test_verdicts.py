"""Plugins whose whole product is the outcome of a test."""

from typing import NamedTuple

import pytest

from pytest_plugin.compat.plugins.trial import cases


class Spec(NamedTuple):
    good: str
    bad: str
    says: str  # in the message of the bad test's failure
    flags: tuple = ()
    files: tuple = ()
    needs: tuple = ()
    outcome: str = "failed"


FEATURE = """
    Feature: Numbers
        Scenario Outline: Good
            Given the number <i>
            Examples:
            | i |
            | 1 |
            | 2 |
            | 3 |
            | 4 |
        Scenario: Bad
            Given a step that nobody wrote
"""
SPECS = {
    "anyio": Spec(
        """
        import anyio
        pytestmark = pytest.mark.anyio
        @pytest.fixture
        def anyio_backend(): return "asyncio"
        @each
        async def test_good(i): assert await anyio.to_thread.run_sync(abs, -i) == i
        """,
        """
        async def test_bad():
            with anyio.fail_after(0): await anyio.sleep_forever()
        """,
        "TimeoutError",
    ),
    "faker": Spec(
        """
        from faker import Faker
        @each
        def test_good(i, faker):
            twin = Faker()
            twin.seed_instance(0)
            assert faker.name() == twin.name()
        """,
        "def test_bad(faker): [faker.unique.boolean() for _ in range(3)]",
        "UniquenessException",
    ),
    "pyfakefs": Spec(
        """
        @each
        def test_good(i, fs_session):
            fs_session.create_file(f"/made/up/{i}", contents="text")
            assert os.path.getsize(f"/made/up/{i}") == 4 and not os.path.exists(__file__)
        """,
        "def test_bad(fs): fs.add_mount_point('/small', total_size=1); fs.create_file('/small/a', contents='ab')",
        "No space left",
    ),
    "pytest-aiohttp": Spec(
        """
        from aiohttp import web
        async def echo(request): return web.Response(text=request.query_string)
        @pytest.fixture
        async def client(aiohttp_client):
            app = web.Application()
            app.router.add_get("/", echo)
            return await aiohttp_client(app, raise_for_status=True)
        @each
        async def test_good(i, client): assert await (await client.get(f"/?{i}")).text() == str(i)
        """,
        "async def test_bad(client): await client.get('/absent')",
        "404",
        flags=("--asyncio-mode=auto",),
        needs=("pytest-asyncio",),
    ),
    "pytest-asyncio": Spec(
        """
        import asyncio
        pytestmark = pytest.mark.asyncio(loop_scope="session")
        @each
        async def test_good(i): assert await (await asyncio.create_subprocess_shell(f"exit {i}")).wait() == i
        """,
        "async def test_bad(): await asyncio.wait_for(asyncio.Event().wait(), 0)",
        "TimeoutError",
    ),
    "pytest-base-url": Spec(
        "@each\ndef test_good(i, base_url): assert base_url == 'mock://site'",
        "def test_bad(base_url): assert base_url is None",
        "'mock://site' is None",
        flags=("--base-url=mock://site",),
    ),
    "pytest-bdd": Spec(
        """
        from pytest_bdd import given, parsers, scenario
        @given(parsers.parse("the number {n:d}"))
        def give(n): assert n > 0
        @scenario("numbers.feature", "Good")
        def test_good(): pass
        """,
        "@scenario('numbers.feature', 'Bad')\ndef test_bad(): pass",
        "StepDefinitionNotFoundError",
        files=(("numbers.feature", FEATURE),),
    ),
    "pytest-check": Spec(
        "@each\ndef test_good(i, check): check.greater(i, 0)",
        "def test_bad(check): check.equal(1, 2)",
        "check 1 == 2",
    ),
    "pytest-env": Spec(
        "SHADE = os.environ['SHADE']\n@each\ndef test_good(i): assert SHADE == os.environ['SHADE'] == 'blue'",
        "def test_bad(): assert os.getenv('SHADE') is None",
        "'blue' is None",
        files=(("pytest.ini", "[pytest]\npythonpath = .\nenv = SHADE=blue"),),
    ),
    "pytest-freezer": Spec(
        """
        @each
        def test_good(i, freezer):
            freezer.move_to("1970-01-01")
            freezer.tick(i)
            assert time.time() == i
        """,
        "@pytest.mark.freeze_time('1970-01-02')\ndef test_bad(): assert time.time() > 1e9",
        "86400.0 >",
    ),
    "pytest-httpx": Spec(
        """
        import httpx
        @each
        def test_good(i, httpx_mock):
            httpx_mock.add_response(url="mock://site/", json=i)
            assert httpx.get("mock://site/", verify=False, trust_env=False).json() == i
        """,
        "def test_bad(httpx_mock): httpx_mock.add_response(url='mock://site/')",
        "mocked but not requested",
        outcome="error",
    ),
    "pytest-icdiff": Spec(
        "@each\ndef test_good(i): assert {'i': i} == dict(i=i)",
        "def test_bad(): assert {'shade': 'blue'} == {'shade': 'red'}",
        "equals failed",
    ),
    "pytest-mock": Spec(
        """
        @each
        def test_good(i, mocker):
            assert os.getcwd() != "elsewhere"
            for name in ("os.getcwd", "os.write", "time.time", "pickle.dumps"):
                mocker.patch(name, return_value="elsewhere")
            assert os.getcwd() == "elsewhere"
        """,
        "def test_bad(mocker): stub = mocker.stub(); stub(1); stub.assert_called_with(2)",
        "pytest introspection follows",
    ),
    "pytest-socket": Spec(
        """
        import socket, pytest_socket
        @each
        @pytest.mark.filterwarnings("ignore")
        def test_good(i):
            with pytest.raises(pytest_socket.SocketBlockedError): socket.socket()
        """,
        "def test_bad(): socket.socket().close()",
        "SocketBlockedError",
        flags=("--disable-socket",),
    ),
    "pytest-timeout": Spec(
        "@each\ndef test_good(i): pass",
        "@pytest.mark.timeout(0.5, func_only=True)\ndef test_bad(): signal.pause()",
        "imeout",
        flags=("--timeout=80",),
    ),
    "pytest-unordered": Spec(
        "from pytest_unordered import unordered\n@each\ndef test_good(i): assert [0, i] == unordered([i, 0])",
        "def test_bad(): assert [1, 2, 3] == unordered([2, 1])",
        "Extra items in the left",
    ),
    "requests-mock": Spec(
        """
        import requests
        @each
        def test_good(i, requests_mock):
            requests_mock.get("mock://site/", json=i)
            assert requests.get("mock://site/").json() == i
        """,
        "def test_bad(requests_mock): requests.get('mock://site/')",
        "No mock address",
    ),
    "typeguard": Spec(
        "import lib\n@each\ndef test_good(i): assert lib.twice(i) == i + i",
        "def test_bad(): lib.twice('a')",
        "TypeCheckError",
        flags=("--typeguard-packages=lib",),
        files=(("lib.py", "def twice(n: int) -> int: return 2 * n"),),
    ),
}


@cases(*SPECS)
def test_verdict(trial):
    spec = SPECS[trial.plugin]
    trial.load(*spec.needs)
    trial.write(spec.good, spec.bad)
    for name, text in spec.files:
        trial.suite.write(name, text)
    if trial.fails:
        trial.expected["test_bad"] = spec.outcome
    trial.run(*spec.flags)
    if trial.fails:
        assert spec.says in trial.message("test_bad")


# On its own, pytest-forked 1.7 cannot marshal the reports of pytest 9.2, and fails every test.
@cases("pytest-forked", without=["plain", "xdist"] * (pytest.version_tuple >= (9, 2)))
def test_forked(trial):
    trial.write(
        """
        seen = []
        @each
        @pytest.mark.forked
        def test_good(i):
            seen.append(i)
            assert seen == [i]
        """,
        "@pytest.mark.forked\ndef test_bad(): os._exit(57)",
    )
    trial.run()
    if trial.fails:
        assert "status 57" in trial.message("test_bad")
