"""The examples and the docs' code blocks, used as they stand."""

import json
import re
import shutil
import signal

import pytest

from campaign.support import Repository, blocks, stand_in_for_make
from harness import REPOSITORY, SCRIPTS
from outlast._campaign.config import spec
from outlast._campaign.config.job import Job, Service
from outlast._campaign.config.metrics import Metric


def shell(project, script, code=0):
    ran = project.run("sh", "-ec", script)
    assert ran.code == code and "warning" not in ran.out, ran
    return ran.out


def test_the_compressors_example(project):
    shutil.copytree(
        REPOSITORY / "examples/compressors",
        project.root,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".*"),
    )
    project.sweep()
    measured = [cell["metrics"] for cell in project.cells("--select", "compress").values()]
    assert len(measured) == 16
    assert all(each["ratio"]["median"] > 2 and len(each["pack"]["samples"]) == 3 for each in measured)


@pytest.mark.skipif(not shutil.which("redis-benchmark"), reason="needs redis-server and redis-tools")
def test_the_redis_example(project):
    text = (REPOSITORY / "examples/redis/outlast.toml").read_text()
    project.campaign(text.replace("-n 20000", "-n 200").replace("repeats = 10", "repeats = 3"))
    project.sweep(0, "--select", "*set,fsync=off*", "--select", "*set,fsync=always*")
    out = project.expect(0, "compare", "--axis", "fsync", "--base", "off").out
    assert re.search(r"^\w+ +redis\[command=set,fsync=always\] +ops .* to .* 3$", out, re.MULTILINE)
    named = project.expect(0, "compare", "--axis", "fsync", "--base", "off", "--metric", "redis_cpu_time").out
    assert "redis_cpu_time" in named and "redis_cpu_time" not in out


def test_the_comparing_pages_example(project):
    project.campaign(
        blocks("comparing", "toml")[0].replace("200000", "2000").replace("repeats = 10", "repeats = 3")
    )
    assert "2 comparisons" in shell(project, blocks("comparing", "sh")[0])
    shown = json.loads(*blocks("comparing", "json"))
    table = json.loads(project.expect(0, "compare", "--axis=level", "--base=1", "--json").out)
    for row in table["comparisons"]:
        row["undecided"] = None  # three noisy repeats may leave it open
    assert shape(table) == shape(shown)


def shape(node):
    if isinstance(node, dict):
        return {key: shape(value) for key, value in node.items()}
    return list(map(shape, node[:1])) if isinstance(node, list) else type(node)


def test_the_guide(project):
    project.campaign(*blocks("campaigns", "toml"))
    for script in blocks("campaigns", "sh"):
        shell(project, script)
    assert list(project.states().values()) == ["passed"] * 6
    shown = json.loads(*blocks("campaigns", "json"))
    status = json.loads(project.expect(0, "status", "--json", "--select", shown["cells"][0]["id"]).out)
    status["cells"][0]["attempts"][0]["governor"] = None  # only some machines have one
    assert shape(status) == shape(shown)


@pytest.mark.parametrize("page", ["tutorial-campaign", "campaigns", "comparing"])
def test_a_failure_at_the_head_of_a_pages_pipe_fails_its_cells(project, page):
    project.campaign(blocks(page, "toml")[0])
    project.write("bin/gzip", "#!/bin/sh\nexit 1").chmod(0o755)
    project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"
    project.sweep(75)
    assert set(project.states("--select", "pack").values()) == {"failed"}


def test_the_guides_loop_gives_up_on_a_spent_cell(project):
    project.campaign("jobs.a.run = 'echo >> ran; false'")
    shell(project, "sleep() { :; }\n" + blocks("campaigns", "sh")[1], 1)
    assert len(project.lines("ran")) == 4


def test_the_references_campaign(project):
    project.campaign("\n".join(each for each in blocks("campaign-file", "toml") if "services" not in each))
    project.write("src/server.c")
    project.write("Makefile")
    stand_in_for_make(project, 'touch "$PREFIX/$1"')
    project.write("bench.sh", '#!/bin/sh -e\ntest -e "$1"; echo Totals; echo "Ops/sec  ${2}e5"').chmod(0o755)
    project.sweep()
    assert project.cells()["bench[engine=valkey,threads=2]"]["metrics"]["ops"]["samples"] == [2e5] * 5


def test_the_reference_has_every_key():
    page = (REPOSITORY / "docs/campaign-file.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", page, re.MULTILINE))))
    for table in (Job, Metric, spec.Notify, spec.Partition, Service, spec.Source):
        assert set(table.__struct_fields__) <= listed


@pytest.fixture
def collector(project):
    """What the soak page's campaign follows. Its virtual machine is the collector's file `gc`."""
    for name in ("openjdk", "jikesrvm"):
        Repository(project, f"../binding-{name}").commit(**{"build.sh": 'install "$1/gc" "$2/java"'})
    collector = Repository(project, "../collector")
    collector.commit(gc='#!/bin/sh\ntest "$GC_STRESS_FACTOR" = 4096 && echo PASSED')
    collector.git("tag", "v1.0")
    project.campaign(*blocks("soak", "toml"))
    return collector


def test_the_soak_pages_example(project, collector):
    soaking, bisecting = blocks("soak", "sh")
    assert "10 passed" in shell(project, soaking) and project.read("site/index.html")
    collector.commit()
    culprit = collector.commit(gc='#!/bin/sh\ntest "$GC_PLAN" != Immix && echo PASSED')
    collector.commit()
    project.expect(1, "soak", "--cells", "2")
    assert shell(project, bisecting).count(f"first bad commit: {culprit}") == 2


def installed_here(project, text):
    return text.replace("/opt/outlast/bin", str(SCRIPTS)).replace("/srv/stress", str(project.root))


@pytest.mark.usefixtures("collector")
def test_the_systemd_unit(project):
    unit = dict(re.findall(r"^(\w+)=(.*)", installed_here(project, *blocks("soak", "ini")), re.MULTILINE))
    shell(project, unit["ExecStartPre"])
    service = project.start(*unit["ExecStart"].split(), cwd=unit["WorkingDirectory"])
    project.await_output(service, "round 2")
    assert project.stop(service, signal.SIGTERM).code == int(unit["SuccessExitStatus"])


@pytest.mark.usefixtures("collector")
def test_the_crontab(project):
    for line in installed_here(project, *blocks("soak", "crontab")).splitlines() * 2:
        assert (
            project.run(
                "env", "-i", "PATH=/usr/bin:/bin", "sh", "-c", line.split(maxsplit=5)[5], cwd="/"
            ).code
            == 0
        )
    assert project.read("soak.log").count("1 turn: 1 passed") == 2
    assert list(project.states("--select", "stress").values()) == ["passed"] * 2 + ["pending"] * 6


@pytest.mark.usefixtures("collector")
def test_the_workflow_carries_on_in_a_wiped_checkout(project, tmp_path):
    project.env["HOME"] = str(tmp_path)
    steps = re.findall(r"run: (.*)", installed_here(project, *blocks("soak", "yaml")))
    for plan in ("SemiSpace", "Immix"):
        shutil.rmtree(project.root)
        project.campaign(*blocks("soak", "toml"))
        assert f"plan={plan}" in "".join(shell(project, step) for step in steps)
        assert project.read("site/index.html") and not (project.root / ".outlast").exists()


GH = """\
#!/bin/sh -e
[ ! -e "$STORE/down" ]
case $1 in
api) name=${2#*name=}; [ ! -e "$STORE/${name%&*}.tar" ] || echo 7 ;;
run) cp "$STORE/$7.tar" . ;;
esac
"""


def test_the_runners_workflow_keeps_one_history_though_no_runner_lasts(project, tmp_path):
    text = (REPOSITORY / "examples/runners/soak.yml").read_text().replace("--duration 4h", "--rounds 1")
    restore, soak, pack, *publish = re.findall(r"run: (?!pip)(.*)", text)
    (store := tmp_path / "store").mkdir()
    (store / "gh").write_text(GH)
    (store / "gh").chmod(0o755)
    project.env |= {"STORE": str(store), "PATH": f"{store}:{project.env['PATH']}"}
    project.env |= {"GITHUB_REPOSITORY": "a/b", "GITHUB_STEP_SUMMARY": "summary"}

    def new_runner():
        shutil.rmtree(project.root)
        project.campaign("jobs.a = { matrix.n = [1, 2, 3, 4, 5, 6], run = 'true' }")
        project.write(
            ".github/restore-state.sh", (REPOSITORY / "examples/runners/restore-state.sh").read_text()
        )

    for shard in "1231":
        new_runner()
        project.env |= {"SHARD": f"{shard}/3", "STATE": f"state-{shard}"}
        out = "".join(shell(project, step) for step in (restore, soak, pack))
        shutil.copy(project.root / f"state-{shard}.tar", store)
    assert "round 2" in out
    new_runner()
    shell(project, "\n".join(publish))
    assert "6 of 6 cells passed" in project.read("summary") and "round 2" in project.read("site/job-a.html")
    (store / "down").touch()
    shell(project, restore, 1)


def test_the_reports_pages_campaign(project):
    project.campaign(*blocks("reports", "toml"))
    project.sweep()
    project.expect(0, "report", "--html", "site")
    assert len(list(project.root.glob("site/charts/bench-ops-by-size-pipeline-*.svg"))) == 2
