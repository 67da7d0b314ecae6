"""Giving a project an environment of its own, with this checkout's outlast and warm bytecode."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import environment
from compat import run
from compat.home import REPOSITORY, Home
from compat.projects import Project

_PYTHON = Path(sys.executable).resolve()


def prepare(project: Project, released_before: str) -> None:
    home = Home(project)
    contents = (_PYTHON, released_before, project.tests_in, project.requirements, project.remove)
    _once(home.folder / "installed", contents, lambda: _install(project, released_before))
    # Every time, since several checkouts share one cache.
    _pip_install(home, released_before, "--editable", REPOSITORY)
    _once(home.folder / "warmed", project.arguments, lambda: run.warm_suite(project))
    run.warm_plugin(project, "outlast")


def _once(stamp: Path, inputs: object, action: Callable[[], None]) -> None:
    if not stamp.exists() or stamp.read_text() != repr(inputs):
        action()
        stamp.write_text(repr(inputs))


def _install(project: Project, released_before: str) -> None:
    home, pinned = Home(project), f"{project.name}=={project.version}"
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(home.folder)
    _tool("uv", "venv", "--quiet", "--no-project", "--python", _PYTHON, home.venv)
    wanted = [pinned, "pytest-xdist", *project.requirements.split()]
    # Compiled now, or the first of the three runs would pay for each module that a test imports late.
    _pip_install(home, released_before, "--compile-bytecode", *wanted, "--editable", REPOSITORY)
    if project.tests_in == "sdist":
        if not any(home.archives.glob("*")):
            only_source = ("--no-deps", f"--no-binary={project.name}")
            _tool("pip", "download", "-qq", *only_source, "--dest", home.archives, pinned)
        _unpack(next(home.archives.iterdir()), home.tests)
        for name in project.remove:
            shutil.rmtree(home.tests / name)
        # Some suites hold files that are meant not to compile.
        _tool("compileall", "-qq", home.tests, check=False)
    run.warm_plugin(project, "xdist")


def _unpack(archive: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        # Not `shutil.unpack_archive`, which before Python 3.11.4 lets a member's path leave the folder.
        subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", folder], check=True)
        next(Path(folder).iterdir()).rename(target)


def _pip_install(home: Home, released_before: str, *arguments: str | Path) -> None:
    options = ("--quiet", f"--python={home.python}", f"--exclude-newer={released_before}")
    _tool("uv", "pip", "install", *options, *arguments)


def _tool(module: str, *arguments: str | Path, check: bool = True) -> None:
    command = [sys.executable, "-m", module, *arguments]
    subprocess.run(command, env=environment(), stdout=sys.stderr, check=check)
