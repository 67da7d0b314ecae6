"""Where a project's files are kept: in the user's cache, outside every checkout."""

import os
import sysconfig
from pathlib import Path

from compat.projects import Project, Side

REPOSITORY = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outlast-compat"


class Home:
    def __init__(self, project: Project) -> None:
        release = f"{project.name}-{project.version}"
        self.archives = CACHE / "archives" / release
        self.folder = CACHE / release
        self.venv = self.folder / "venv"
        self.python = self.venv / "bin/python"
        self.result = self.folder / "result.json"
        packages = Path(sysconfig.get_path("platlib", "venv", {"platbase": str(self.venv)}))
        self.tests = self.folder / "source" if project.tests_in == "sdist" else packages

    def log(self, side: Side) -> Path:
        return self.folder / f"{side}.log"
