"""The examples and the docs' code blocks, used as they stand."""

import json
import re
import shutil
import signal
import sys

import pytest

from campaign.support import Repository, blocks, stand_in_for_make
from harness import REPOSITORY, SCRIPTS
from outlast._campaign.config import spec
from outlast._campaign.config.job import Job, Service
from outlast._campaign.config.metrics import Metric

BROKEN = "#!/bin/sh\nexit 7"  # as the collector of the soak page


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
    project.write("bench.sh", '#!/bin/sh\n[ $2 = 1 ] || echo Totals; echo "Ops/sec  $((2 - $2 / 4))e4"')
    project.write("bin/mail", "#!/bin/sh\ncat >> mailed").chmod(0o755)
    project.sweep(75)
    reasons = " ".join(str(cell["reason"]) for cell in project.cells().values())
    assert "Totals" in reasons and "metric ops" in reasons and "bench[" in project.read("mailed")


@pytest.mark.skipif(not shutil.which("redis-benchmark"), reason="needs redis-server and redis-tools")
def test_the_references_service_that_dies(project):
    (text,) = (each for each in blocks("campaign-file", "toml") if "services" in each)
    project.campaign(text.replace("-t get", "shutdown nosave"))
    project.sweep(75)
    assert "redis" in project.cells()["cache"]["reason"]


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


def test_the_systemd_unit(project, collector):
    unit = dict(re.findall(r"^(\w+)=(.*)", installed_here(project, *blocks("soak", "ini")), re.MULTILINE))
    shell(project, unit["ExecStartPre"])
    service = project.start(*unit["ExecStart"].split(), cwd=unit["WorkingDirectory"])
    project.await_output(service, "round 2")
    culprit = collector.commit(gc=BROKEN)
    project.await_output(service, f"first bad commit: {culprit}")
    assert project.stop(service, signal.SIGTERM).code == int(unit["SuccessExitStatus"])


def test_the_crontab(project, collector):
    def an_hour():
        lines = installed_here(project, *blocks("soak", "crontab")).splitlines()
        cron = ("env", "-i", "PATH=/usr/bin:/bin", "sh", "-c")
        return [project.run(*cron, line.split(maxsplit=5)[5], cwd="/").code for line in lines]

    assert an_hour() == an_hour() == [0, 0]
    assert project.read("soak.log").count("1 turn: 1 passed") == 2
    assert list(project.states("--select", "stress").values()) == ["passed"] * 2 + ["pending"] * 6
    collector.commit(gc=BROKEN)
    assert an_hour() == [1, 0] and "1 turn: 1 failed" in project.read("soak.log")


def test_the_workflow_carries_on_in_a_wiped_checkout(project, tmp_path, collector):
    project.env["HOME"] = str(tmp_path)
    steps = re.findall(r"run: (.*)", installed_here(project, *blocks("soak", "yaml")))
    for plan in ("SemiSpace", "Immix"):
        shutil.rmtree(project.root)
        project.campaign(*blocks("soak", "toml"))
        assert f"plan={plan}" in "".join(shell(project, step) for step in steps)
        assert project.read("site/index.html") and not (project.root / ".outlast").exists()
    collector.commit(gc=BROKEN)
    assert [project.run("sh", "-ec", step).code for step in steps] == [1, 0]
    assert "exit status 7" in project.read("site/index.html")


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

    def new_runner(run="true"):
        shutil.rmtree(project.root)
        project.campaign(f"jobs.a = {{ matrix.n = [1, 2, 3, 4, 5, 6], run = '{run}' }}")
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
    project.campaign("jobs.a = { matrix.n = [1, 2, 3, 4, 5, 6], run = 'exit 7' }")
    shell(project, soak, 1)
    shell(project, pack)
    shutil.copy(project.root / "state-1.tar", store)
    new_runner("exit 7")
    shell(project, "\n".join(publish))
    assert "exit status 7" in project.read("summary")
    (store / "down").touch()
    shell(project, restore, 1)


def test_the_reports_pages_campaign(project):
    project.campaign(*blocks("reports", "toml"))
    project.sweep()
    project.expect(0, "report", "--html", "site")
    assert len(list(project.root.glob("site/charts/bench-ops-by-size-pipeline-*.svg"))) == 2


def test_the_recipes_for_pandas_leave_a_failed_cell_without_a_value(project):
    pytest.importorskip("pandas")
    project.campaign("""
        [jobs.a]
        matrix = { level = [1, 2], threads = [1, 2] }
        run = '[ $level$threads != 22 ]; echo $((level * 10))'
        metrics.ops.pattern = '(.+)'
    """)
    project.sweep(75)
    project.expect(0, "report", "--csv", "attempts.csv")
    *start, last = ["import pandas", *blocks("reports", "python")[0].splitlines()]
    ran = project.run(sys.executable, "-c", "\n".join([*start, f"print({last}.to_dict())"]))
    assert ran.out == "{1: 15.0, 2: 10.0}\n", ran
    failed = "\nprint(runs.query('outcome == \"failed\"').ops.isna().tolist())"
    assert project.run(sys.executable, "-c", blocks("comparing", "python")[0] + failed).out == "[True]\n"


def test_the_gate_on_two_commits(project):
    upstream = Repository(project)
    upstream.commit(cost="100")
    upstream.git("checkout", "-b", "my-branch")
    project.campaign("""
        source = { repo = "upstream", branch = "main" }
        [jobs.a]
        run = 'cat "$OUTLAST_CHECKOUT/cost"'
        metrics.cost = { pattern = '([0-9]+)', unit = "s" }
        repeats = 10
    """)
    for cost, code, said in (("101", 0, "same"), ("150", 1, "worse"), ("none", 75, "")):
        upstream.commit(cost=cost)
        ran = project.run("sh", "-c", blocks("comparing", "sh")[1])
        assert ran.code == code and said in project.read("comment.md"), ran


def test_the_frameworks_pages_campaigns(project):
    junit, listed = blocks("frameworks", "toml")
    project.campaign(junit + listed)
    project.write("test_it.py", "def test_passes(): pass\ndef test_fails(): assert 0")
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.write("tests", '#!/bin/sh\n[ "$1" != --list ] || exec printf "0\\n1\\n77\\n"\nexit $1')
    stand_in_for_make(project, 'install tests "$PREFIX"')
    project.sweep(75)
    assert "test_fails" in project.cells()["suite"]["reason"]
    assert list(project.states("--select", "test").values()) == ["passed", "failed", "skipped"]


def test_a_slow_machine_at_a_site(project):
    campaign, site, expected = blocks("sites", "toml")
    project.campaign(campaign.replace("52000", "40000"))
    project.write("site.toml", site)
    project.env["OUTLAST_SITE"] = "site.toml"
    assert "metric triad" in project.sweep(75).out
    again = project.run("sh", "-c", blocks("sites", "sh")[0].replace("n17", "*"))
    assert "Triad: 40000" in again.out, again
    project.write("site.toml", site + expected.replace("n17", "*"))
    project.sweep(0)
    assert "a slow DIMM" in project.expect(0, "status").out


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [("52000", "44000", "metric triad"), ("echo Solution validates;", "", "validates")],
)
def test_the_reframe_pages_checks(project, right, wrong, said):
    project.campaign(blocks("reframe", "toml")[0].replace(right, wrong))
    project.sweep(75)
    assert all(said in cell["reason"] for cell in project.cells("--select", "triad").values())
