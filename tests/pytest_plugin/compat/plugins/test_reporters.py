"""Plugins that report on tests: each test must be in the report once, with its outcome."""

import html
import json
import re

from pytest_plugin.compat.plugins.trial import cases

GOOD, BAD = "@each\ndef test_good(i): pass", "def test_bad(): assert 'blue' == 'red'"


def short(nodeid):
    return nodeid.partition("::")[2]


def read_allure(suite, ran):
    results = [json.loads(path.read_text()) for path in suite.root.glob("allure/*-result.json")]
    return [(result["name"], result["status"]) for result in results]


def read_html(suite, ran):
    data = json.loads(html.unescape(re.search('data-jsonblob="(.*?)"', suite.read("page.html"))[1]))
    return [(short(test), row["result"].lower()) for test, rows in data["tests"].items() for row in rows]


def read_ctrf(suite, ran):
    results = json.loads(suite.read("ctrf.json"))["results"]
    assert results["summary"]["tests"] == len(results["tests"])
    assert not any(test["retries"] for test in results["tests"])
    return [(short(test["name"]), test["status"]) for test in results["tests"]]


def read_json_report(suite, ran):
    report = json.loads(suite.read(".report.json"))
    assert report["exitcode"] == ran.code and report["summary"]["collected"] == len(report["tests"])
    return [(short(test["nodeid"]), test["outcome"]) for test in report["tests"]]


def read_reportlog(suite, ran):
    events = [json.loads(line) for line in suite.lines("events.jsonl")]
    events = [event for event in events if event.get("when") != "config"]  # warnings of plugins as they load
    ends = [event for event in events if event["$report_type"] in ("SessionStart", "SessionFinish")]
    assert ends == [events[0], events[-1]] and events[-1]["exitstatus"] == ran.code
    return [(short(event["nodeid"]), event["outcome"]) for event in events if event.get("when") == "call"]


def read_teamcity(suite, ran):
    said = {}
    for kind, name in re.findall(
        r"##teamcity\[test(Started|Failed|Finished) .*?\bname='test_it\.(.*?)'", ran.out
    ):
        said.setdefault(name.replace("(", "[").replace(")", "]"), []).append(kind)
    whole = {"Started Finished": "passed", "Started Failed Finished": "failed"}
    return [(name, whole.get(" ".join(kinds), " ".join(kinds))) for name, kinds in said.items()]


REPORTERS = {
    "allure-pytest": (["--alluredir=allure"], read_allure),
    "pytest-html": (["--html=page.html"], read_html),
    "pytest-json-ctrf": (["--ctrf=ctrf.json"], read_ctrf),
    "pytest-json-report": (["--json-report"], read_json_report),
    "pytest-reportlog": (["--report-log=events.jsonl"], read_reportlog),
    "teamcity-messages": (["--teamcity"], read_teamcity),
}


def check_report(trial, plugin, ran):
    # xdist reports a crash in no phase, which each reporter takes its own way. Allure writes from the worker.
    excused = trial.doomed if not trial.is_outlast or plugin == "allure-pytest" else None
    reported = [result for result in REPORTERS[plugin][1](trial.suite, ran) if result[0] != excused]
    expected = [result for result in trial.expected.items() if result[0] != excused]
    assert sorted(reported) == sorted(expected), f"{plugin} reports {reported}"


@cases("pytest-json-ctrf", "pytest-reportlog", "teamcity-messages")
def test_report(trial):
    trial.write(GOOD, BAD)
    check_report(trial, trial.plugin, trial.run(*REPORTERS[trial.plugin][0]))


@cases("allure-pytest")
def test_allure(trial):
    trial.write("import allure\n@each\ndef test_good(i): allure.attach(f'note {i}')", BAD)
    trial.suite.write("allure/old-result.json", '{"name": "test_old", "status": "passed"}')
    # Each xdist worker cleans the folder as it starts, so the replacement for a dead one loses results.
    if trial.crashes and not trial.is_outlast:
        (trial.suite.root / "allure/old-result.json").unlink()
        ran = trial.run("--alluredir=allure")
    else:
        ran = trial.run("--alluredir=allure", "--clean-alluredir")
    check_report(trial, trial.plugin, ran)
    notes = sorted(path.read_text() for path in trial.suite.root.glob("allure/*-attachment*"))
    assert notes == ["note 1", "note 2", "note 3", "note 4"]


@cases("pytest-html")
def test_html(trial):
    trial.load("pytest-metadata")
    trial.write(
        "import pytest_html\n@each\ndef test_good(i, extras): extras.append(pytest_html.extras.url(f'note{i}'))",
        BAD,
    )
    check_report(trial, trial.plugin, trial.run("--html=page.html"))
    links = set(re.findall(r"note(\d)", trial.suite.read("page.html")))
    assert {f"test_good[{i}]" for i in links} == set(trial.named("passed"))


@cases("pytest-json-report")
def test_json_report(trial):
    trial.write("@each\ndef test_good(i, json_metadata): json_metadata['i'] = i; print('said', i)", BAD)
    check_report(trial, trial.plugin, trial.run("--json-report"))
    tests = json.loads(trial.suite.read(".report.json"))["tests"]
    extras = {(t["metadata"]["i"], t["call"]["stdout"]) for t in tests if t["outcome"] == "passed"}
    assert extras == {(i, f"said {i}\n") for i in (1, 2, 3, 4) if f"test_good[{i}]" != trial.doomed}


@cases("pytest-github-actions-annotate-failures", asks_for_xdist=True)
def test_annotations(trial):
    trial.suite.env["GITHUB_ACTIONS"] = "true"
    trial.write("import warnings\n@each\ndef test_good(i): i == 4 and warnings.warn('mind the gap')", BAD)
    ran = trial.run()
    annotated = re.findall(r"::error file=test_it.py\S*?::(test_[\w\[\]]+)", ran.out)
    assert annotated == ([] if trial.crashes and not trial.is_outlast else trial.named("failed"))
    assert len(re.findall("::warning file=test_it.py.*::mind the gap", ran.out)) == 1


@cases("pytest-instafail")
def test_instafail(trial):
    trial.write(GOOD, BAD)
    ran = trial.run("--instafail")
    shown = re.findall(r"^_+ (.*) _+$", ran.out, re.MULTILINE)
    assert shown == (["test_it.py"] if trial.crashes and not trial.is_outlast else trial.named("failed"))
    assert "= FAILURES =" not in ran.out


@cases("pytest-sugar", asks_for_xdist=True)
def test_sugar(trial):
    trial.write(GOOD, BAD)
    ran = trial.run("--force-sugar", "--verbose")
    counts = dict(re.findall(r"^ +(\d+) (passed|failed)$", ran.out, re.MULTILINE))
    # Sugar counts neither a failure outside the three phases nor a test without a teardown.
    if trial.crashes and not trial.is_outlast:
        assert counts == {"3": "passed"}
        return
    assert counts == {str(len(trial.named(o))): o for o in set(trial.expected.values())}
    assert re.findall(r"^―+ (.*) ―+$", ran.out, re.MULTILINE) == trial.named("failed")
    assert re.findall(r"(\d+)% ", ran.out)[-1] == "100"
