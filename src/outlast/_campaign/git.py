"""Where outlast's clones are, and how git is run on them."""

import os
import re
import shutil
from pathlib import Path

from outlast._campaign.config.fingerprints import digest
from outlast._campaign.config.folder import StateFolder
from outlast._campaign.config.spec import Repository
from outlast._remote.engines import no_prompts

# Set when outlast is started from a git hook, where they would point git at the user's repository. And a clone's
# hash function has to be its source's.
_FOREIGN = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|NAMESPACE|\w*OBJECT_DIRECTOR\w+|QUARANTINE_PATH|DEFAULT_HASH)"
)
# Credentials may still come from a helper, or from GIT_ASKPASS as under Jenkins.
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never", "LC_ALL": "C"}
_OBJECT = re.compile(r"[0-9a-f]{2}/[0-9a-f]+|pack/pack-\w+\.(pack|promisor|idx)|info/alternates")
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
    own = {name: value for name, value in os.environ.items() if not _FOREIGN.fullmatch(name)}
    return own | _NO_PROMPTS | no_prompts()


def link_objects(source: str, target: str) -> None:
    """Gives one repository's `objects` folder the files of another's that it lacks, as hard links where it can."""
    # A pack comes before its index.
    for path in sorted(Path(source).glob("*/*"), key=lambda path: path.suffix == ".idx"):
        name = path.relative_to(source)
        if _OBJECT.fullmatch(str(name)) and not (own := Path(target, name)).exists():
            own.parent.mkdir(exist_ok=True)
            try:
                own.hardlink_to(path)
            except OSError:
                Path(shutil.copy(path, own.with_name(f"tmp_{own.name}"))).rename(own)
