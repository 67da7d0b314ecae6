"""`[source]`: outlast's own clones, and a checkout for each commit in use. All through the `git` program."""

import asyncio
import math
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

from outlast._campaign import git
from outlast._campaign.backends.interface import Output
from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.spec import Repository
from outlast._campaign.engine.trash import Trash
from outlast._campaign.events import Emit, Warned
from outlast._campaign.waiting import Loop
from outlast._ledger.campaign.rows import commits_of, make_revision
from outlast._system.errors import BadInput, CampaignError

R = TypeVar("R")

_FETCH_LIMIT = 600.0
_CLONE_LIMIT = 6 * 3600.0


class GitError(CampaignError):
    pass


class Clone:
    """A bare clone of one repository. `name` is a companion's, or empty for the source."""

    def __init__(
        self, name: str, repository: Repository, campaign: Campaign, supervisors: Supervisors
    ) -> None:
        self.name = name
        self._supervisors = supervisors
        self._folder = campaign.folder
        self._branch = repository.branch
        self._ref = git.followed_ref(repository)
        self._is_path = not re.match(r"[^/]+:", repository.repo)  # git's own rule
        path = os.path.expanduser(repository.repo)  # noqa: PTH111 (pathlib's raises for an unknown user)
        self._url = str(campaign.home / path) if self._is_path else repository.repo
        self._shown = re.sub(r"://[^/]*@", "://", repository.repo)  # without credentials
        self._path = git.clone_path(campaign.folder, name, repository)
        self._tip = git.tip_ref(repository)
        self._opened = False

    async def fetch(self) -> str:
        """Fetch the branch, and return its newest commit."""
        limit = _CLONE_LIMIT if await self._open() else _FETCH_LIMIT
        done = await self._fetch(f"+{self._ref}:{self._tip}", limit=limit)
        if done.status != 0:
            raise GitError(await self._why_not(done))
        return await self._git("rev-parse", "--verify", self._tip)

    async def tip(self) -> str | None:
        return await self._commit(self._tip)

    async def peek(self) -> str:
        """The branch's newest commit, without writing anything."""
        done = await self._try("ls-remote", "--exit-code", "--", self._url, self._ref, here=True)
        if commit := done.stdout.split()[0] if done.status == 0 else await self.tip():
            return commit
        raise GitError(await self._why_not(done))

    async def peek_at(self, revision: str) -> str:
        """Like `resolve`, without writing anything. Of a URL, a commit that has not been fetched needs a name."""
        if self._is_path:
            followed = re.sub(r"^HEAD\b", self._ref, revision)
            arguments = ("rev-parse", "--quiet", "--verify", "--end-of-options", f"{followed}^{{commit}}")
            done = await self._try("-C", self._url, *arguments, here=True)
        else:
            names = [self._ref] if revision == "HEAD" else [f"refs/heads/{revision}", f"refs/tags/{revision}"]
            done = await self._try("ls-remote", "--", self._url, *names, f"{names[-1]}^{{}}", here=True)
        if done.status == 0 and done.stdout:
            return done.stdout.splitlines()[-1].split()[0]  # of a tag, the commit comes last
        if commit := revision if re.fullmatch(r"[0-9a-f]{40,64}", revision) else await self.known(revision):
            return commit
        raise BadInput(f"`{revision}` is no commit of {self._shown}, or none that outlast has fetched")

    async def resolve(self, revision: str) -> str:
        """What the user's repository means by `revision`, such as `v1.2` or `main~3`."""
        await self._open()
        if not re.fullmatch(r"[0-9a-f]{40,64}", revision) or not await self._commit(revision):
            await self._fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", limit=_CLONE_LIMIT)
        if commit := await self._commit(re.sub(r"^HEAD\b", self._tip, revision)):
            return commit
        raise BadInput(f"`{revision}` is no commit of {self._shown}")

    async def known(self, revision: str) -> str | None:
        """Like `resolve`, as of the last fetch. Writes nothing."""
        followed = "|".join(map(re.escape, filter(None, ["HEAD", self._branch])))
        return await self._commit(re.sub(rf"^(?:{followed})(?=$|[~^])", self._tip, revision))

    async def merge_bases(self, good: str, bad: str) -> list[str]:
        done = await self._try("merge-base", "--all", good, bad)
        if done.status not in (0, 1):
            raise GitError(f"git failed on {self._shown}: {_complaint(done)}")
        return done.stdout.split()

    async def candidates(self, bad: str, goods: Collection[str]) -> list[str]:
        """The commits that may be the first bad one, those that would halve the rest best coming first."""
        lines = await self._git("rev-list", "--bisect-all", bad, "--not", *goods, "--")
        return [line.split()[0] for line in lines.splitlines()]

    async def parent(self, commit: str) -> str:
        """The commit's first parent."""
        return await self._git("rev-parse", "--verify", f"{commit}^")

    async def describe(self, commit: str) -> str:
        return await self._git("log", "-1", "--no-show-signature", "--format=%s (%an, %as)", commit, "--")

    async def check_out(self, commit: str) -> None:
        """Make a checkout. It is made beside its place and then moved there, so one that exists is whole."""
        folder, run = self.unfinished(commit), partial(self._git, here=True)
        await run("clone", "--quiet", "--shared", "--no-checkout", "--", str(self._path), str(folder))
        if (shallow := self._path / "shallow").exists():  # as in a CI checkout; git then ignores --shared
            (folder / ".git/objects/info/alternates").write_bytes(bytes(self._path / "objects"))
            shutil.copy(shallow, folder / ".git")
        # Submodules' relative URLs start from the origin's.
        await run("-C", str(folder), "config", "remote.origin.url", self._url)
        await run("-C", str(folder), "checkout", "--quiet", "--detach", commit)
        if (folder / ".gitmodules").exists():
            # Only a repository that is itself a local path is trusted to name others.
            trusted = self._is_path or self._url.startswith("file:")
            local = ("-c", "protocol.file.allow=always") if trusted else ()
            await run("-C", str(folder), *local, "submodule", "update", "--quiet", "--init", "--recursive")
        folder.rename(self._folder.checkout(self.name, commit))

    def unfinished(self, commit: str) -> Path:
        return self._folder.checkout(self.name, commit).with_suffix(".partial")

    async def _git(self, *arguments: str, here: bool = False) -> str:
        done = await self._try(*arguments, here=here, limit=_CLONE_LIMIT)
        if done.status != 0:
            raise GitError(f"git failed on {self._shown}: {_complaint(done)}")
        return done.stdout.strip()

    async def _fetch(self, *refspecs: str, limit: float) -> Output:
        options = ("--quiet", "--force", "--prune", "--update-shallow")
        return await self._try("fetch", *options, "--", self._url, *refspecs, limit=limit)

    async def _open(self) -> bool:
        """Make the clone if it is missing. Returns whether it has yet to get its first commit."""
        if not self._opened:
            # Only the ledger's one writer comes here, so a lock is one that a killed git has left.
            for stale in (*self._path.glob("*.lock"), *self._path.glob("refs/**/*.lock")):
                stale.unlink()
            if not (self._path / "outlast-ready").exists():
                await self._git("init", "--quiet", "--bare", "--", str(self._path), here=True)
                (self._path / "outlast-ready").touch()
            self._opened = await self.tip() is not None
        return not self._opened

    async def _commit(self, revision: str) -> str | None:
        name = f"{revision}^{{commit}}"
        done = await self._try("rev-parse", "--quiet", "--verify", "--end-of-options", name)
        return done.stdout.strip() if done.status == 0 else None

    async def _why_not(self, failure: Output) -> str:
        if failure.status == 2 or "couldn't find remote ref" in failure.stderr:
            heads = await self._try("ls-remote", "--heads", "--", self._url, here=True)
            branches = re.findall(r"refs/heads/(\S+)", heads.stdout)[:10]
            there = f"its branches are: {', '.join(branches)}" if branches else "it has no commits"
            return f"{self._shown} has no branch `{self._branch or 'HEAD'}`; {there}"
        return f"could not fetch {self._shown}: {_complaint(failure)}"

    async def _try(self, *arguments: str, here: bool = False, limit: float = _FETCH_LIMIT) -> Output:
        """Run git, in the clone unless `here`. It has no terminal and no input, so nothing can wait at a prompt."""
        argv = [*git.command(None if here else self._path), *arguments]
        return await self._supervisors.capture(argv, env=git.environment(), timeout=limit)


def _complaint(done: Output) -> str:
    lines = [line.strip() for line in done.stderr.splitlines() if line.strip()]
    ending = "it took too long" if done.status is None else f"exit status {done.status}"
    return " ".join(lines[:3]) or ending


def clones(campaign: Campaign, supervisors: Supervisors) -> dict[str, Clone]:
    source = campaign.spec.source
    repositories: dict[str, Repository] = {"": source, **source.companions} if source else {}
    return {name: Clone(name, repository, campaign, supervisors) for name, repository in repositories.items()}


def ask_clones(
    campaign: Campaign, warn: Callable[[str], None], question: Callable[[dict[str, Clone]], Awaitable[R]]
) -> R:
    """Ask git about the source without becoming the runner, and without writing anything."""

    async def ask() -> R:
        with Path(os.devnull).open() as no_lock:
            supervisors = Supervisors(str(campaign.home), no_lock.fileno(), warn)
            try:
                return await question(clones(campaign, supervisors))
            finally:
                await supervisors.close()

    with asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(ask())


class Sources:
    """The source and its companions. Without `[source]` there are none, and the revision is empty."""

    def __init__(self, campaign: Campaign, trash: Trash, supervisors: Supervisors, emit: Emit) -> None:
        self._campaign = campaign
        self._trash = trash
        self._emit = emit
        self.clones = clones(campaign, supervisors)
        self._complaints: dict[str, str] = {}
        self._fetching = asyncio.Lock()
        self._fetched_at, self._revision = -math.inf, ""
        self._checking_out = asyncio.Lock()

    async def newest(self) -> str:
        asked = time.monotonic()
        async with self._fetching:
            if self._fetched_at <= asked:  # cells that start together share a fetch
                start = time.monotonic()
                commits = {name: await self._newest(clone) for name, clone in self.clones.items()}
                self._fetched_at, self._revision = start, make_revision(commits)
            return self._revision

    async def resolve(self, revision: str) -> str:
        async with self._fetching:
            return await self.clones[""].resolve(revision)

    async def check_out(self, revision: str) -> None:
        for name, commit in commits_of(revision).items():
            final = self._campaign.folder.checkout(name, commit)
            if not final.exists():
                async with self._checking_out:
                    if not final.exists():
                        self._trash.discard(str(self.clones[name].unfinished(commit)))
                        await self.clones[name].check_out(commit)

    async def _newest(self, clone: Clone) -> str:
        try:
            commit = await clone.fetch()
        except GitError as error:
            if (last := commits_of(self._revision).get(clone.name) or await clone.tip()) is None:
                raise
            if self._complaints.get(clone.name) != str(error):  # once, not for each cell of an outage
                self._complaints[clone.name] = str(error)
                self._emit(Warned(f"{error}; going on with {last[:10]}, the last commit fetched"))
            return last
        self._complaints.pop(clone.name, None)
        return commit
