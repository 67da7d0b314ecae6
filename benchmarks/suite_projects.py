"""The whole suites of real projects, plainly and with outlast, compared test by test.

Each comes from its source archive on PyPI, into an environment of its own that is kept in the user's cache.
BENCHMARK_PROJECTS, a list with spaces between, chooses some.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import suites
from benchmarks.measure import Row, environment, seconds

_REPOSITORY = Path(__file__).resolve().parent.parent


class Project(NamedTuple):
    version: str
    requirements: str
    arguments: tuple[str, ...] = ()
    workers: int = 2


PROJECTS = {
    "attrs": Project("26.1.0", ". cloudpickle hypothesis pympler"),
    "click": Project("8.5.1", "."),
    "django-filter": Project(
        "26.2",
        ". django-crispy-forms djangorestframework markdown pytest-django pytz",
        ("--ds=tests.settings",),
    ),
    # It imports a private name that later releases of pytest lack.
    "flask": Project("3.1.3", ". asgiref greenlet pytest==8.4.* python-dotenv"),
    # Its session fixture serves on a fixed port, which only one worker can do.
    "httpx": Project(
        "0.29.0",
        ".[brotli,cli,http2,socks,zstd] chardet cryptography trio trustme uvicorn",
        ("-m", "not network"),
        workers=1,
    ),
    "pytest": Project("9.2.0", ".[dev]"),
}


def run(folder: Path) -> Iterator[Row]:
    for name in os.environ.get("BENCHMARK_PROJECTS", "").split() or PROJECTS:
        project, source, programs = PROJECTS[name], *_install(name)
        taken, found = {}, {}
        for side, flags in (("plain", []), ("ours", [f"--outlast-jobs={project.workers}"])):
            junit = source.parent / f"{side}.xml"
            command = [programs / "python", "-m", "pytest", "--cache-clear", f"--junitxml={junit}", *flags]
            path = f"{programs}{os.pathsep}{os.environ['PATH']}"
            taken[side] = seconds([*command, *project.arguments], source, [0, 1], PATH=path)
            found[side] = suites.outcomes(junit)
        differing = suites.differences(found["plain"], found["ours"])
        results = [result for each in found["plain"].values() for result in each]
        failing = sum("failure" in result or "error" in result for result in results)
        details = [
            f"{failing} fail plainly",
            f"{taken['ours'] / taken['plain']:.2f} of the plain time",
            *differing,
        ]
        yield Row(
            f"{name} {project.version}, {len(results):,} tests",
            len(differing),
            "differ",
            0,
            "; ".join(details),
        )


def _install(name: str) -> tuple[Path, Path]:
    """Returns the project's source folder, and that of its environment's programs."""
    project = PROJECTS[name]
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    home = cache / "outlast-benchmarks" / f"{name}-{project.version}"
    programs, source = home / "venv/bin", home / f"{name.replace('-', '_')}-{project.version}"

    def pip(*arguments: str | Path, cwd: Path = home) -> None:
        subprocess.run([programs / "pip", "-qq", *arguments], cwd=cwd, env=environment(), check=True)

    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home / "venv"], check=True)
        pip("download", "--no-deps", f"--no-binary={name}", f"{name}=={project.version}")
        shutil.unpack_archive(f"{source}.tar.gz", home, filter="data")
        pip("install", *project.requirements.split(), cwd=source)
        (home / "ready").touch()
    pip("install", "--editable", _REPOSITORY)
    return source, programs
