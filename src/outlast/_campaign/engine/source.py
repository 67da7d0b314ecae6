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
_OTHER_HASH = re.compile(r"mismatched algorithms|does not support this repository's object format")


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
        self._promisor: dict[str, str] = {}  # see `_promisor_settings`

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
        is_here = re.fullmatch(r"[0-9a-f]{40,64}", revision) and await self._commit(revision)
        if not is_here or _cuts(self._path):
            everything = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            await self._fetch(*everything, limit=_CLONE_LIMIT, deepen=True)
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
        if not done.stdout and (self._path / "shallow").exists():
            raise GitError(
                f"the ends share no history in the shallow clone {self._shown}; run `git fetch --unshallow` there"
            )
        return done.stdout.split()

    async def list_commits(self, bad: str, goods: Collection[str], *options: str) -> list[list[str]]:
        """The words of each line of `git rev-list`, for the commits that may be the first bad one."""
        lines = await self._git("rev-list", *options, bad, "--not", *goods, "--")
        return [line.split() for line in lines.splitlines()]

    async def parent(self, commit: str) -> str | None:
        """The commit's first parent, or None if it is where a history begins."""
        await self.refuse_cut([commit])
        return await self._commit(f"{commit}^")

    async def refuse_cut(self, commits: Collection[str]) -> None:
        """Raises `GitError` if a shallow clone hides the parents of one of these, since it then stands for them all."""
        for commit in _cuts(self._path).intersection(commits):
            if "\nparent " in (await self._git("cat-file", "commit", commit)).partition("\n\n")[0]:
                raise GitError(
                    f"the search leads to {commit[:10]}, where the shallow clone {self._shown} is cut off, so the "
                    "cause may be any commit before it; run `git fetch --unshallow` there, and bisect again"
                )

    async def describe(self, commit: str) -> str:
        options = ("--no-show-signature", "--abbrev=10", "--format=%h %s (%an, %as)")
        return await self._git("log", "-1", *options, commit, "--")

    async def check_out(self, commit: str) -> None:
        """Make a checkout. It is made beside its place and then moved there, so one that exists is whole."""
        folder = self.unfinished(commit)
        run = partial(self._git, "-C", str(folder), here=True)
        # Not `git clone --shared`: that copies a shallow clone, and cannot tell the hash of one that has no branch.
        hash_function = "sha256" if len(commit) == 64 else "sha1"
        await self._git("init", "--quiet", f"--object-format={hash_function}", "--", str(folder), here=True)
        (folder / ".git/objects/info/alternates").write_bytes(bytes(self._path / "objects"))
        if (shallow := self._path / "shallow").exists():
            shutil.copy(shallow, folder / ".git")
        # Submodules' relative URLs start from the origin's.
        await run("remote", "add", "--", "origin", self._url)
        for setting in self._promisor.items():
            await run("config", "--", *setting)
        refspecs = ("refs/tags/*:refs/tags/*", "refs/heads/*:refs/remotes/origin/*")
        await run("fetch", "--quiet", "--no-auto-gc", "--", str(self._path), *refspecs)
        # Cells get copies, whose files must still look unchanged to git.
        await run("config", "core.checkStat", "minimal")
        await run("config", "core.trustctime", "false")
        await run("checkout", "--quiet", "--detach", commit)
        if (folder / ".gitmodules").exists():
            # Only a repository that is itself a local path is trusted to name others.
            trusted = self._is_path or self._url.startswith("file:")
            local = ("-c", "protocol.file.allow=always") if trusted else ()
            await run(*local, "submodule", "update", "--quiet", "--init", "--recursive")
        folder.rename(self._folder.checkout(self.name, commit))

    def unfinished(self, commit: str) -> Path:
        return self._folder.checkout(self.name, commit).with_suffix(".partial")

    async def _git(self, *arguments: str, here: bool = False) -> str:
        done = await self._try(*arguments, here=here, limit=_CLONE_LIMIT)
        if done.status != 0:
            raise GitError(f"git failed on {self._shown}: {_complaint(done)}")
        return done.stdout.strip()

    async def _fetch(self, *refspecs: str, limit: float, deepen: bool = False) -> Output:
        options = ["--quiet", "--force", "--prune", "--update-shallow"]
        if self._promisor:
            await self._link_objects()
        elif deepen and (self._path / "shallow").exists():
            options.append("--unshallow")  # as far as the source now goes
        arguments = ("fetch", *options, "--", self._url, *refspecs)
        done = await self._try(*arguments, limit=limit)
        if _OTHER_HASH.search(done.stderr) and not await self._git("for-each-ref", "--count=1"):
            other = "sha256" if await self._git("rev-parse", "--show-object-format") == "sha1" else "sha1"
            shutil.rmtree(self._path)
            await self._create(f"--object-format={other}")
            if self._promisor:
                await self._link_objects()
            done = await self._try(*arguments, limit=limit)
        return done

    async def _open(self) -> bool:
        """Make the clone if it is missing. Returns whether it has yet to get its first commit."""
        if not self._opened:
            # Only the ledger's one writer comes here, so a lock is one that a killed git has left.
            for stale in (*self._path.glob("*.lock"), *self._path.glob("refs/**/*.lock")):
                stale.unlink()
            self._promisor = await self._promisor_settings()
            if self._promisor or not (self._path / "outlast-ready").exists():
                await self._create()
            self._opened = await self.tip() is not None
        return not self._opened

    async def _create(self, *options: str) -> None:
        """Makes the clone, or only brings its settings up to date."""
        await self._git("init", "--quiet", "--bare", *options, "--", str(self._path), here=True)
        for setting in self._promisor.items():
            await self._git("config", "--", *setting)
        (self._path / "outlast-ready").touch()

    async def _promisor_settings(self) -> dict[str, str]:
        """If the source is a local partial clone, the settings with which git gets missing files from its origin."""
        if not self._is_path:
            return {}
        done = await self._try("-C", self._url, "config", "--local", "--get-regexp", r"^remote\.", here=True)
        theirs = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
        remote = next((key.rpartition(".")[0] for key in theirs if key.endswith(".partialclonefilter")), None)
        if f"{remote}.url" not in theirs:
            return {}
        return {"remote.promisor.url": theirs[f"{remote}.url"], "remote.promisor.promisor": "true"}

    async def _link_objects(self) -> None:
        """Takes a partial clone's objects as a local `git clone` does. A fetch would ask it for those that it lacks."""
        ask = partial(self._git, "-C", self._url, here=True)
        source = Path(self._url, await ask("rev-parse", "--git-common-dir"))
        await self._supervisors.call(git.link_objects, str(source / "objects"), str(self._path / "objects"))
        ours, theirs = _cuts(self._path), _cuts(source)
        if ours - theirs:  # the source may have been deepened, or cloned anew
            ours -= set((await ask("rev-list", "--all")).split())
        if ours | theirs:
            (self._path / "shallow").write_text("".join(f"{commit}\n" for commit in sorted(ours | theirs)))
        else:
            (self._path / "shallow").unlink(missing_ok=True)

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


def _cuts(repository: Path) -> set[str]:
    """The commits at which a shallow repository's history ends."""
    shallow = repository / "shallow"
    return set(shallow.read_text().split()) if shallow.exists() else set()


class CommitGraph:
    """A clone's history, as a bisection sees it. With `first_parent`, a merged branch counts as one commit."""

    def __init__(self, clone: Clone, first_parent: bool) -> None:
        self.merge_bases, self.parent, self._list = clone.merge_bases, clone.parent, clone.list_commits
        self._options = ["--first-parent"] if first_parent else []

    async def candidates(self, bad: str, goods: Collection[str]) -> list[str]:
        return [words[0] for words in await self._list(bad, goods, "--bisect-all", *self._options)]

    async def history(self, bad: str, goods: Collection[str]) -> dict[str, list[str]]:
        lines = await self._list(bad, goods, "--parents", "--topo-order", "--reverse", *self._options)
        return {commit: parents[:1] if self._options else parents for commit, *parents in lines}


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
        supervisors = Supervisors(str(campaign.home), warn)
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
