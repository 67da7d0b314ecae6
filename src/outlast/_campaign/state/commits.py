"""What outlast's clone says of the commits in a ledger. Without the clone, or git, nothing is known of them."""

import functools
import subprocess
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from outlast._campaign import git
from outlast._campaign.config.campaign import Campaign

_FORMAT = ("--no-show-signature", "--encoding=UTF-8", "--format=%H %ct %s")


class Commit(NamedTuple):
    hash: str
    date: str = ""
    subject: str = ""


class Commits:
    def __init__(self, campaign: Campaign, hashes: Iterable[str]) -> None:
        source = campaign.spec.source
        self._clone = git.clone_path(campaign.folder, "", source) if source else None
        self.added = functools.cache(self._added)
        self.leads_to = functools.cache(self._leads_to)
        self._known: dict[str, Commit] = {}
        self.tip = next(iter(self._log("-1", git.tip_ref(source))), None) if source else None
        if wanted := set(hashes):
            self._log("--no-walk", revisions=wanted)

    def __getitem__(self, commit: str) -> Commit:
        return self._known.get(commit) or Commit(commit)

    def descendants(self, commit: str, among: Collection[str]) -> set[str]:
        between = self._git("rev-list", "--ancestry-path", revisions=[f"^{commit}", *among])
        return set(between).intersection(among)

    def off_the_branch(self, commits: Collection[str]) -> set[str]:
        return set(self._git("rev-list", revisions=[*commits, f"^{self.tip.hash}"])) if self.tip else set()

    def _added(self, old: str, new: str) -> list[Commit]:
        """The commits that `new` has and `old` lacks, from `new` backwards."""
        if old not in self._known:
            self._log("--no-walk", revisions=[old])
        if old == new or old not in self._known:
            return []
        return self._log("--topo-order", revisions=[new, f"^{old}"])

    def _leads_to(self, old: str, new: str) -> bool:
        return old == new or self._git("merge-base", old, new) == [old]

    def _log(self, *options: str, revisions: Collection[str] = ()) -> list[Commit]:
        fields = (line.split(" ", 2) for line in self._git("log", *_FORMAT, *options, revisions=revisions))
        found = [
            Commit(name, time.strftime("%Y-%m-%d", time.gmtime(min(int(when or 0), 2**37))), subject)
            for name, when, subject in fields
        ]
        self._known |= {commit.hash: commit for commit in found}
        return found

    def _git(self, name: str, *arguments: str, revisions: Collection[str] = ()) -> list[str]:
        if self._clone is None or not self._clone.exists():
            return []
        from_stdin = ["--ignore-missing", "--stdin"] if revisions else []
        argv = [*git.command(self._clone), name, *from_stdin, *arguments]
        try:
            given = "".join(f"{each}\n" for each in revisions).encode()
            done = subprocess.run(argv, input=given, env=git.environment(), capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return []
        return done.stdout.decode(errors="replace").split("\n")[:-1]
