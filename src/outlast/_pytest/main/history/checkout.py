"""The commit and the branch that a run tests."""

import os
import subprocess
from pathlib import Path

from outlast._ledger.history import Checkout
from outlast._pytest.main.history.texts import storable

_PATIENCE = 2  # seconds for each call of git
# Of GitHub, GitLab and Jenkins. They check out a commit and not a branch, so git cannot say these.
_PULL_REQUESTS = (
    ("GITHUB_HEAD_REF", "GITHUB_BASE_REF"),
    ("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME"),
    ("CHANGE_BRANCH", "CHANGE_TARGET"),
)
_BRANCHES = ("GITHUB_REF_NAME", "CI_COMMIT_BRANCH", "BRANCH_NAME")


def read_checkout(root: Path) -> Checkout:
    """What git and the CI service say of the repository that holds `root`. Outside one, nothing is known."""
    if not any(os.path.lexists(folder / ".git") for folder in (root, *root.parents)):
        return Checkout()
    found = _git(root, "log", "-1", "--no-show-signature", "--encoding=UTF-8", "--format=%H %s")
    if not found:
        return Checkout()
    commit, _, subject = found.partition(" ")
    branch, base = _branches(root)
    edited = _git(root, "status", "--porcelain", "--untracked-files=no", "--ignore-submodules=dirty")
    return Checkout(commit, subject[:200], branch, base, edited=bool(edited))


def _branches(root: Path) -> tuple[str | None, str | None]:
    """The branch and, in a pull request, the one that it is to be merged into."""
    for source, target in _PULL_REQUESTS:
        if (branch := os.environ.get(source)) and (base := os.environ.get(target)):
            return storable(branch), storable(base)
    names = [_git(root, "branch", "--show-current"), *map(os.environ.get, _BRANCHES)]
    return next((storable(name) for name in names if name), None), None


def _git(root: Path, *arguments: str) -> str:
    """What git prints, or nothing if it fails."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
            check=True,
        )
        return done.stdout.decode(errors="replace").strip()
    except Exception:  # a suite may have replaced `subprocess` with something that raises what it likes
        return ""
