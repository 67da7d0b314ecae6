"""Following git repositories."""

import functools
import http.server
import random
import shutil
import threading
import time

import psutil
import pytest

from campaign.support import FOLLOWING, Repository, Terminal, runs
from harness import SCRIPTS, wait_until


def test_a_sweep_pins_one_commit_and_never_touches_the_repository(project, upstream):
    project.campaign(FOLLOWING, slots=1)
    old = upstream.commit(quality="good")
    hold = project.write("hold")
    runner = project.start_outlast("run")
    project.await_lines("ran")
    new = upstream.commit()
    hold.unlink()
    assert project.finish(runner).code == 0
    assert {cell["commit"] for cell in project.cells().values()} == {old}  # `status` does not fetch

    project.write("upstream/quality", "unbuildable")  # not committed
    before = {path: path.stat().st_mtime_ns for path in upstream.path.rglob("*")}
    assert f"3 to do, at commit {new[:10]}" in project.sweep(0, "--dry-run").out
    # As in a git hook.
    project.sweep(env=project.env | {"GIT_DIR": f"{upstream.path}/.git", "GIT_WORK_TREE": str(upstream.path)})
    project.sweep()
    assert runs(project) == [("a", old), ("b", old), ("a", new), ("b", new)]
    assert project.folders("checkouts") == [new]
    assert before == {path: path.stat().st_mtime_ns for path in upstream.path.rglob("*")}


def test_companions_and_submodules(project, upstream):
    binding, inner = Repository(project, "binding"), Repository(project, "inner")
    inner.commit(part="of the submodule")
    upstream.git("-c", "protocol.file.allow=always", "submodule", "add", "../inner", "sub")
    upstream.commit()
    project.campaign("""
        source = { repo = "upstream", companions.open-jdk.repo = "binding" }
        [jobs.a]
        run = 'echo $OUTLAST_COMMIT_OPEN_JDK $(cat "$OUTLAST_CHECKOUT_OPEN_JDK/v" "$OUTLAST_CHECKOUT/sub/part") >> ran'
    """)
    for version in "12":
        commit = binding.commit(v=f"{version} ")
        project.sweep()
        assert project.lines("ran")[-1] == f"{commit} {version} of the submodule"
    assert len(project.folders("checkouts")) == 2


def test_a_force_push_is_followed(project, upstream):
    project.campaign(FOLLOWING)
    upstream.commit(quality="good")
    upstream.commit()
    project.sweep()
    upstream.git("reset", "--hard", "HEAD~")
    rewritten = upstream.commit(quality="bad")
    project.sweep(75)
    assert runs(project)[-1][1] == rewritten


def test_a_renamed_branch_or_a_missing_remote_warns_and_uses_the_last_commit(project, upstream):
    project.campaign(FOLLOWING, slots=1)
    commit = upstream.commit(quality="good")
    project.expect(0, "soak", "--cells", "1")
    upstream.git("branch", "--move", "trunk")
    assert "has no branch `main`; its branches are: trunk" in project.expect(0, "soak", "--cells", "1").out
    shutil.rmtree(upstream.path)
    assert project.expect(0, "soak", "--rounds", "2").out.count("warning: could not fetch") == 1
    assert [each for _, each in runs(project)] == [commit] * 6


def test_a_failed_first_clone_exits_4(project):
    project.campaign(FOLLOWING)
    assert "could not fetch upstream" in project.sweep(4).out
    upstream = Repository(project)
    assert "it has no commits" in project.expect(4, "soak").out
    upstream.commit(quality="good")
    project.sweep()


def test_git_never_waits_at_a_prompt(project):
    class AsksForAPassword(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), AsksForAPassword) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            project.env["no_proxy"] = "127.0.0.1"
            project.campaign(f"source.repo = 'http://127.0.0.1:{server.server_port}/r'\njobs.a.run = 'true'")
            terminal = Terminal(project, SCRIPTS / "outlast", "run")
            assert terminal.finish() == 4 and "prompts disabled" in terminal.text()
        finally:
            server.shutdown()


def test_a_shallow_repository_can_be_followed(project, upstream):
    upstream.commit(quality="good")
    commit = upstream.commit()
    upstream.git("clone", "--depth=1", upstream.path.as_uri(), "../shallow")
    project.campaign(
        "source.repo = 'shallow'\njobs.a.run = 'git -C \"$OUTLAST_CHECKOUT\" rev-list HEAD > seen'"
    )
    project.sweep()
    assert project.lines("seen") == [commit]


def test_a_kill_in_the_middle_of_gits_work_spoils_nothing(project, upstream):
    project.campaign(FOLLOWING)
    dice = random.Random(0)
    for _ in range(12):
        commit = upstream.commit(quality="good")
        daemon = project.start_outlast("soak")
        wait_until(psutil.Process(daemon.pid).children)  # the supervisor of its first git command
        time.sleep(dice.uniform(0.03, 0.25))
        assert "warning: could not" not in project.stop(daemon).out
    project.expect(0, "soak", "--rounds", "1")
    assert runs(project)[-1][1] == commit and project.folders("checkouts") == [commit]


def test_a_pass_without_todays_repositories_is_not_shown_as_one(project, upstream):
    upstream.commit()
    text = "[jobs.a]\nrun = 'true'"
    project.campaign(text)
    for line in ("source.repo = 'upstream'", "source.companions.b.repo = 'upstream'"):
        project.sweep()
        project.campaign(text := f"{line}\n{text}")
        assert project.states() == {"a": "pending"}


def test_a_new_commit_leaves_the_folders_that_are_not_this_sweeps_to_remove(project, upstream):
    upstream.commit()
    project.write("other.toml", "source.repo = 'upstream'\n[jobs.a]\nbuild = ': other'\nkeep = true")
    project.campaign(
        """
        source.repo = "upstream"
        jobs.a.run = 'true'
        jobs.b = { build = 'true', cleanup = 'echo "$X" > cleaned', env.X = "$secret" }
        jobs.c = { needs = ["b"], run = 'true' }
        """
    )
    project.sweep(0, "other.toml")
    project.sweep(0, "--select", "b", env=project.env | {"secret": "s"})
    folders = project.folders("stages")
    upstream.commit()
    project.sweep(0, "--select", "a")
    assert project.folders("stages") == folders and len(folders) == 2


SEES_QUALITY = "source.repo = '{}'\njobs.a.run = 'cat \"$OUTLAST_CHECKOUT/quality\" >> seen'"


def test_credentials_come_from_git_askpass(project, upstream):
    upstream.commit(quality="good")
    upstream.git("update-server-info")

    class WantsAPassword(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == "Basic Y2k6Y2k=":  # ci:ci
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            return self.end_headers()

    handler = functools.partial(WantsAPassword, directory=upstream.path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            (askpass := project.write("askpass", "#!/bin/sh\necho ci")).chmod(0o755)
            project.env |= {"no_proxy": "127.0.0.1", "GIT_ASKPASS": str(askpass)}
            project.campaign(SEES_QUALITY.format(f"http://127.0.0.1:{server.server_port}/.git"))
            project.sweep()
        finally:
            server.shutdown()
    assert project.read("seen") == "good"


@pytest.mark.parametrize(
    ("theirs", "default"), [("sha256", "sha1"), ("sha1", "sha256"), ("sha256", "sha256")]
)
def test_either_hash_function(project, theirs, default):
    project.env["GIT_DEFAULT_HASH"] = theirs
    upstream = Repository(project)
    old = upstream.commit(quality="old ")
    upstream.commit(quality="new ")
    project.env["GIT_DEFAULT_HASH"] = default
    project.campaign(SEES_QUALITY.format("upstream"))
    project.sweep()
    project.sweep(0, "--at", old)
    assert project.read("seen") == "new old "


@pytest.mark.parametrize("how", ["--filter=blob:none", "--filter=tree:0", "--filter=blob:none --depth=2"])
def test_a_partial_clone_serves_what_it_has_and_its_origin_the_rest(project, upstream, how):
    for quality in ("older ", "old ", "new "):
        upstream.commit(quality=quality)
    upstream.git("config", "uploadpack.allowFilter", "true")
    upstream.git("clone", *how.split(), upstream.path.as_uri(), "../partial")
    before = sorted((project.root / "partial").rglob("*"))
    project.campaign(SEES_QUALITY.format("partial"))
    away = upstream.path.rename(project.root / "away")
    project.sweep()
    assert "git failed on partial" in project.sweep(4, "--at", "HEAD~1").out
    away.rename(upstream.path)
    project.sweep(0, "--at", "HEAD~1")
    assert project.read("seen") == "new old " and before == sorted((project.root / "partial").rglob("*"))


BUG = "source.repo = '{}'\njobs.a.run = 'test ! -e \"$OUTLAST_CHECKOUT/bug\"'"


def test_a_commit_without_a_parent_can_be_the_first_bad_one(project, upstream):
    good = upstream.commit(quality="good")
    upstream.git("switch", "--orphan", "other")
    root = upstream.commit(bug="")
    upstream.commit()
    upstream.git("switch", "main")
    upstream.git("merge", "--allow-unrelated-histories", "other")
    project.campaign(BUG.format("upstream"))
    assert f"first bad commit: {root}" in project.expect(0, "bisect", "a", "--good", good).out


def test_the_cut_of_a_shallow_clone_is_not_blamed_until_the_clone_is_whole(project, upstream):
    upstream.commit()
    upstream.git("switch", "--create", "topic")
    culprit = upstream.commit(bug="")
    for _ in range(4):
        upstream.commit()
    upstream.git("switch", "main")
    good = upstream.commit(quality="good")
    upstream.git("merge", "--no-ff", "topic")
    upstream.git("clone", "--depth=3", upstream.path.as_uri(), "../clone")
    project.campaign(BUG.format("clone"))
    out = project.expect(1, "bisect", "a", "--good", good).out
    assert "the shallow clone clone is cut off" in out and "first bad" not in out
    upstream.git("-C", "../clone", "fetch", "--unshallow")
    assert f"first bad commit: {culprit}" in project.expect(0, "bisect", "a", "--good", good).out


def test_a_checkout_has_the_repositorys_tags(project, upstream):
    upstream.commit()
    upstream.git("tag", "--annotate", "--message=first", "v1")
    upstream.commit()
    project.campaign("source.repo = 'upstream'\njobs.a.run = 'git -C \"$OUTLAST_CHECKOUT\" describe > seen'")
    project.sweep()
    assert project.read("seen").startswith("v1-1-g")
