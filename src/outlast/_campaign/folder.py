"""Where things are in a campaign's state folder. No name here is made from free text."""

from pathlib import Path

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
        self.ballast = root / "ballast"
        self.trash = root / "trash"

    # These are strings, since a `Path` for each would be a tenth of what a trivial cell costs.

    def output(self, attempt: int) -> str:
        return f"{self.attempts}/{attempt // 1000}/{attempt}"

    def log(self, attempt: int) -> str:
        return f"{self.output(attempt)}.log"

    def check_log(self, attempt: int) -> str:
        return f"{self.output(attempt)}.check.log"

    def stage(self, job: str, fingerprint: str) -> str:
        return f"{self.stages}/{job}-{fingerprint}"

    def checkout(self, repository: str, commit: str) -> Path:
        """`repository` is a companion's name, or empty for the source itself."""
        return self.checkouts / (f"{repository}-{commit}" if repository else commit)
