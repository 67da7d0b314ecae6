"""Whose a file is, which files matter, and their names, which stay the same in another checkout."""
# ruff: noqa: PTH118, PTH119, PTH120

import contextlib
import csv
import fnmatch
import json
import os
import re
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path

from outlast._pytest.inputs.paths import status_of
from outlast._system.unpatched import namespace_of, real

MOST_FILES = 200_000
_NEVER_NAMED = frozenset((".git", ".hg", ".svn", ".hypothesis", ".pytest_cache", "__pycache__"))
_KERNELS = ("/proc/", "/sys/", "/dev/")
_IN_MEMORY = "/dev/shm/"  # an ordinary folder, to which people copy checkouts and data
_OF_EDITORS = re.compile(r"(^|/)(\.idea/|(\.#[^/]*|#[^/]*#|4913|\.[^/]*\.sw.|\.DS_Store)$)|(~|___jb_\w+)$")
_OUTLAST = os.path.join(Path(__file__).parents[2], "")


class Owner(Enum):
    """Whose code a Python file is."""

    PROJECT = auto()
    LIBRARY = auto()
    PYTHON = auto()
    IMPORTER = auto()  # the part of Python that finds modules and distributions
    PYTEST = auto()
    OUTLAST = auto()


class TooManyFiles(Exception):
    def __str__(self) -> str:
        return f"rootdir has over {MOST_FILES:,} files; list the large folders in outlast_ignore_paths"


class Project:
    def __init__(self, root: Path, ignored: Sequence[str], own_folders: Sequence[Path]) -> None:
        """`ignored` are patterns of paths on which no test depends, and `own_folders` hold what pytest keeps."""
        self.root = os.path.join(root, "")
        patterns = [each.removeprefix("./").rstrip("/") for each in ignored]
        either = "|".join(fnmatch.translate(form) for each in patterns for form in (each, f"{each}/*"))
        self._ignored = re.compile(either) if either else None
        self._own = tuple(os.path.join(folder, "") for folder in own_folders)
        self._temp = (*_both_forms(os.environ.get("TMPDIR") or tempfile.tempdir or "/tmp"), _IN_MEMORY)
        self._stdlib = _both_forms(sysconfig.get_path("stdlib"))
        self.site_folders = [*site.getsitepackages(), site.getusersitepackages()]
        self._sites = tuple(form for folder in self.site_folders for form in _both_forms(folder))
        self.local_distributions = _installed_from_folders(self.site_folders)
        self._local = tuple(path for paths in self.local_distributions.values() for path in paths)
        homes: dict[str, str | Path] = {
            "": root,
            "$VIRTUAL_ENV/": sys.prefix,
            "$PYTHONHOME/": sys.base_prefix,
        }
        self._homes = [
            (form, label) for label, home in homes.items() if home != "/usr" for form in _both_forms(home)
        ]
        self._owners: dict[str, Owner] = {}

    def name(self, path: str) -> str:
        for home, label in self._homes:
            if path.startswith(home):
                return label + path.removeprefix(home)
        return "." if f"{path}/" == self.root else path

    def path(self, name: str) -> str:
        for home, label in self._homes:
            if label and name.startswith(label):
                return home + name.removeprefix(label)
        return os.path.normpath(os.path.join(self.root, name))

    def without_paths(self, text: str) -> str:
        """The text with what differs between checkouts, the paths of rootdir and of Python, left out."""
        for home, label in self._homes:
            if len(home) > 1:
                text = text.replace(home[:-1], label[:-1] or "$ROOT")
        return text

    def owner(self, path: str) -> Owner:
        if path not in self._owners:
            self._owners[path] = self._find_owner(path)
        return self._owners[path]

    def _find_owner(self, path: str) -> Owner:
        if path.startswith(_OUTLAST):
            return Owner.OUTLAST
        if home := next((each for each in self._sites if path.startswith(each)), None):
            package = path.removeprefix(home).partition("/")[0]
            if package in ("_pytest", "pytest", "pluggy"):
                return Owner.PYTEST
            if package == "importlib_metadata":
                return Owner.IMPORTER
            return Owner.PROJECT if path.startswith(self._local) else Owner.LIBRARY
        if path.startswith(("<frozen importlib._", "<frozen zipimport")):
            return Owner.IMPORTER
        if path.startswith(("<frozen", *self._stdlib)):
            return Owner.IMPORTER if "/importlib/metadata/" in path else Owner.PYTHON
        return Owner.PROJECT

    def is_ignored(self, path: str) -> bool:
        if f"{path}/".startswith(self._own):
            return True
        if _is_the_kernels(path):
            return True
        name = self.name(path)
        if name.endswith((".dist-info/RECORD", ".dist-info/direct_url.json")):  # they name the checkout
            return True
        if "__pycache__" in name or ".hypothesis" in name.split("/"):
            return True
        return bool(self._ignored and self._ignored.match(name))

    def installation(self) -> tuple[int, int]:
        """When a package was last installed, by the clock of files, and a count that a removal changes."""
        found = [each for folder in self.site_folders for each in Path(folder).glob("*-info")]
        return max(
            (status.st_ctime_ns for status in map(status_of, map(str, found)) if status), default=0
        ), len(found)

    def is_temporary(self, path: str) -> bool:
        """Whether it is in a temporary folder, which may hold rootdir or, as under tox, lie inside it."""
        if path.startswith(self.root):
            return any(path.startswith(temp) and len(temp) > len(self.root) for temp in self._temp)
        return path.startswith(self._temp)

    def entries(self, folder: str) -> list[str]:
        """The names in a folder that can matter to a test."""
        names = (name for name in real.listdir(folder) if name not in _NEVER_NAMED)
        return sorted(name for name in names if not self.is_ignored(os.path.join(folder, name)))

    def walk(self) -> Iterator[os.DirEntry[str]]:
        """Every file and folder below rootdir that can matter to a test, but for those of Python's environments."""
        folders, count, targets = [self.root], 0, {real_folder(self.root)}
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.pop()) as listing:
                for entry in listing:
                    is_scratch = self.is_temporary(f"{entry.path}/")
                    if is_scratch or entry.name in _NEVER_NAMED or self.is_ignored(entry.path):
                        continue
                    if is_a_folder(entry):
                        if _is_a_tools_folder(entry):
                            continue
                        if not entry.is_symlink() or _leads_elsewhere(entry, targets):
                            folders.append(entry.path)
                    if (count := count + 1) > MOST_FILES:
                        raise TooManyFiles
                    yield entry


def is_an_editors(name: str) -> bool:
    return bool(_OF_EDITORS.search(name))


def is_a_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that cannot be followed
        return False


def real_folder(path: str) -> str:
    return os.path.join(os.path.realpath(path), "")


def are_nested(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


def _is_the_kernels(path: str) -> bool:
    return f"{path}/".startswith(_KERNELS) and not path.startswith(_IN_MEMORY)


def _leads_elsewhere(link: os.DirEntry[str], walked: set[str]) -> bool:
    """Whether its target is neither in nor above a folder that is walked. If so, it is added to those."""
    target = real_folder(link.path)
    if _is_the_kernels(target[:-1]) or any(are_nested(target, each) for each in walked):
        return False
    walked.add(target)
    return True


def _is_a_tools_folder(folder: os.DirEntry[str]) -> bool:
    marks = ["pyvenv.cfg", "conda-meta"]
    if folder.name.startswith("."):  # Cargo's `target` has this mark too, and holds programs that tests run
        marks.append("CACHEDIR.TAG")
    return any(real.access(os.path.join(folder.path, mark), os.F_OK) for mark in marks)


def _both_forms(folder: str | Path) -> tuple[str, ...]:
    return tuple(dict.fromkeys(os.path.join(form(folder), "") for form in (str, os.path.realpath)))


def _installed_from_folders(site_folders: Sequence[str]) -> dict[str, set[str]]:
    """The packages of each distribution that was installed from a folder, as `pip install .` does, by its metadata's
    folder. They are the project's own code, wherever they lie.
    """
    found = {}
    for origin in (file for folder in site_folders for file in Path(folder).glob("*-info/direct_url.json")):
        with contextlib.suppress(OSError, ValueError, IndexError):
            if "dir_info" in json.loads(origin.read_bytes()):
                rows = csv.reader(origin.with_name("RECORD").read_text("utf-8").splitlines())
                tops = {"".join(row[0].partition("/")[:2]) for row in rows}
                found[origin.parent.name] = {os.path.join(origin.parent.parent, top) for top in tops}
    return found


def source_of(path: str) -> str | None:
    """The Python file of which this is the cached bytecode, if it is that."""
    folder, name = os.path.split(path)
    if os.path.basename(folder) != "__pycache__" or not name.endswith(".pyc"):
        return None
    return os.path.join(os.path.dirname(folder), f"{name.partition('.')[0]}.py")


def file_of(module: str) -> object:
    """The `__file__` of an imported module, or None."""
    return namespace_of(sys.modules.get(module)).get("__file__")
