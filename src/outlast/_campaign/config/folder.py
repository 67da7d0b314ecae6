"""Where things are in a campaign's state folder. No name here is made from free text."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from outlast._campaign.logs import SETUP_SUFFIX
from outlast._ledger.campaign.locks import WRITER, commands_alive
from outlast._ledger.campaign.rows import commits_of
from outlast._system.errors import BadInput

DEFAULT_NAME = ".outlast"


class StateFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.ledger = root / "ledger.sqlite"
        self.digests = root / "digests.json"
        self.attempts = root / "attempts"
        self.stages = root / "stages"
        self.clones = root / "clones"
        self.checkouts = root / "checkouts"
        self.trees = root / "trees"
        self.ballast = root / "ballast"
        self.trash = root / "trash"
        self.requests = root / "requests"
        self._root = str(root)

    def claim(self) -> None:
        """Make the folder. One that is not outlast's yet must hold nothing that outlast would remove."""
        if not self.root.exists():
            self.root.mkdir(parents=True, exist_ok=True)
            (self.root / ".gitignore").write_text("*\n")
        elif not self.ledger.exists() and not (self.root / WRITER).exists():
            folders = (self.attempts, self.stages, self.clones, self.checkouts, self.trees, self.trash)
            for own in (*folders, self.ballast):
                if own.exists():
                    raise BadInput(f"{own} is in the way; give --state a folder of its own")

    def commands_alive(self) -> bool:
        return commands_alive(self.root)

    def log_name(self, attempt: int) -> str:
        """Where a log is in its state folder. A published page should not name this machine's folders."""
        return self.log(attempt).removeprefix(f"{self._root}/")

    # These are strings, since a `Path` for each would be a tenth of what a trivial cell costs.

    def output(self, attempt: int) -> str:
        return f"{self._root}/attempts/{attempt // 1000}/{attempt}"

    def log(self, attempt: int) -> str:
        return f"{self.output(attempt)}.log"

    def check_log(self, attempt: int) -> str:
        return f"{self.output(attempt)}.check.log"

    def setup_log(self, attempt: int) -> str:
        return f"{self.output(attempt)}{SETUP_SUFFIX}"

    def logs(self, attempt: int) -> tuple[str, str, str]:
        return self.log(attempt), self.setup_log(attempt), self.check_log(attempt)

    def script(self, attempt: int) -> str:
        return f"{self.output(attempt)}.script"

    def temporary(self, attempt: int) -> str:
        return f"{self.output(attempt)}.tmp"

    def stage(self, job: str, fingerprint: str) -> str:
        return f"{self._root}/stages/{job}-{fingerprint}"

    def checkout(self, repository: str, commit: str) -> Path:
        """Where a commit is checked out. `repository` is a companion's name, or empty for the source itself."""
        return self.checkouts / (f"{repository}-{commit}" if repository else commit)

    def trees_of(self, revision: str) -> Path:
        return self.trees / hashlib.blake2b(revision.encode(), digest_size=6).hexdigest()

    def tree(self, revision: str, fingerprint: str) -> Path:
        """The folder of a cell's own copies of the checkouts."""
        return self.trees_of(revision) / fingerprint

    def in_tree(self, tree: Path, repository: str) -> Path:
        return tree / (f"companion-{repository}" if repository else "source")

    def checkouts_of(self, *revisions: str) -> set[Path]:
        return {self.checkout(*each) for revision in revisions for each in commits_of(revision).items()}


class MergedFolder(StateFolder):
    """Several state folders as one, for reading: a merged ledger, and each attempt's files where they are."""

    def __init__(
        self, folders: Sequence[StateFolder], ledger: Path, origins: Mapping[int, tuple[int, int]]
    ) -> None:
        """`origins` gives each attempt's folder and its id there. The clones are those of the folder last at work."""
        super().__init__(folders[origins[max(origins)][0] if origins else 0].root)
        self.ledger, self._folders, self._origins = ledger, folders, origins

    def commands_alive(self) -> bool:
        return any(folder.commands_alive() for folder in self._folders)

    def log_name(self, attempt: int) -> str:
        place, own = self._origins[attempt]
        return f"{self._folders[place].root.name}/{self._folders[place].log_name(own)}"

    def output(self, attempt: int) -> str:
        place, own = self._origins[attempt]
        return self._folders[place].output(own)
