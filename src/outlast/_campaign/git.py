"""Where outlast's clones are, and how git is run on them."""

import os
import re
from pathlib import Path

from outlast._campaign.config.fingerprints import digest
from outlast._campaign.config.folder import StateFolder
from outlast._campaign.config.spec import Repository

# Set when outlast is started from a git hook, where they would point git at the user's repository.
_FOREIGN = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|NAMESPACE|\w*OBJECT_DIRECTOR\w+|QUARANTINE_PATH)"
)
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
    "SSH_ASKPASS": "",
    "LC_ALL": "C",
}
_SETTINGS = (
    "gc.autoDetach=false",  # a supervisor would end a detached one half-way
    "maintenance.autoDetach=false",
    "gc.pruneExpire=never",  # commits that were force-pushed away are still in the ledger, and in checkouts
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
    "safe.bareRepository=all",
)


def clone_path(folder: StateFolder, name: str, repository: Repository) -> Path:
    return folder.clones / f"{name or 'source'}-{digest(repository.repo)[:8]}.git"


def followed_ref(repository: Repository) -> str:
    return f"refs/heads/{repository.branch}" if repository.branch else "HEAD"


def tip_ref(repository: Repository) -> str:
    """The ref in outlast's clone that holds the branch as it was last fetched."""
    return f"refs/outlast/tip-{digest(followed_ref(repository))[:8]}"


def command(clone: Path | None) -> list[str]:
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    return ["git", *settings, *(["--git-dir", str(clone)] if clone else [])]


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _FOREIGN.fullmatch(name)} | _NO_PROMPTS
