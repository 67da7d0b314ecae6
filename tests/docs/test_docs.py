"""The manual's links, its list of flags, and its examples for the pytest plugin."""

import re
import shlex
import shutil
import sys

import pytest

from docs import commands, pages
from harness import REPOSITORY
from outlast._pytest import options

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]
COMMANDS = {
    command
    for page in PAGES
    if page.stem not in (*pages.FOLLOWED, "README")
    for command in re.findall(r"^\$ (pytest .*)", page.read_text("utf-8"), re.MULTILINE)
}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_manuals_first_page_lists_every_other():
    index = (REPOSITORY / "docs/index.md").read_text("utf-8")
    assert [page.name for page in PAGES[2:] if f"({page.name})" not in index] == ["index.md"]


def test_the_page_of_commands_is_current():
    assert (REPOSITORY / "docs/commands.md").read_text("utf-8") == commands.page(), (
        "run `make docs/commands.md`"
    )


def test_the_chart_of_speeds_is_current(project):
    drawn = project.run(sys.executable, str(REPOSITORY / "benchmarks/chart.py")).out
    assert (REPOSITORY / "docs/images/speed.svg").read_text("utf-8") == drawn, (
        "run `make docs/images/speed.svg`"
    )


def test_the_messages_in_the_manual_exist():
    source = "".join(path.read_text("utf-8") for path in REPOSITORY.glob("src/**/*.py"))
    table = (REPOSITORY / "docs/troubleshooting.md").read_text("utf-8").partition("## By message")[2]
    messages = re.findall(r"^\| `(.*?)`", table, re.MULTILINE)
    assert messages and [each for each in messages if each not in source] == []


@pytest.mark.parametrize("name", [*pages.FOLLOWED, "../README"])
def test_a_reader_can_follow_the_page(project, name):
    if not shutil.which(program := {"leaks": "gcc", "frameworks": "cmake"}.get(name, "sh")):
        pytest.skip(f"needs {program}")
    if name == "../README":
        shutil.copy(REPOSITORY / "examples/pytest/test_gpu_library.py", project.root)
    project.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p outlast"}
    page = REPOSITORY / f"docs/{name}.md"
    assert pages.follow(page, project.root, lambda command: project.run("sh", "-c", command).out)


def test_the_workflow_with_a_cached_ledger(project):
    project.write("test_it.py", "import os\ndef test_it(): assert os.environ['RESULT'] == 'passed'")
    project.env |= {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-p outlast",
        "GITHUB_STEP_SUMMARY": "page",
    }
    steps = re.findall(r"run: ((?:pytest|outlast) .*)", (REPOSITORY / "docs/ci.md").read_text("utf-8"))
    for project.env["RESULT"], codes in (("passed", [0, 0]), ("failed", [1, 0])):
        assert [project.run("sh", "-c", step).code for step in steps] == codes
    assert "new: passed in run 1" in project.read("page") and project.read("report/index.html")


def test_the_flags_in_the_manual_are_those_that_exist():
    flags = {name for name, _, _ in options.FLAGS}
    reference = (REPOSITORY / "docs/pytest.md").read_text("utf-8")
    assert set(re.findall(r"^\| `--outlast-([a-z-]+)", reference, re.MULTILINE)) == flags
    assert set(re.findall(r"^\| `(outlast_\w+)", reference, re.MULTILINE)) == {
        options.key_of(name) for name, _ in (*options.INI_ONLY, *options.INI_LISTS)
    }
    assert {
        flag for page in PAGES for flag in re.findall(r"--outlast-([a-z-]+)", page.read_text("utf-8"))
    } == flags


@pytest.mark.parametrize("command", sorted(COMMANDS - {"pytest --outlast-watch"}))  # which never ends
def test_pytest_commands_run_the_manuals_own_code(project, command):
    words = shlex.split(command, comments=True)
    reference = (REPOSITORY / "docs/pytest.md").read_text("utf-8")
    for code in re.findall(r"```python\n(.*?)```", reference, re.DOTALL):
        project.write("conftest.py" if code.startswith("# conftest.py") else "test_manual.py", code)
    project.write("test_port.py", "import os\ndef test_port(): assert int(os.environ['TEST_PORT']) >= 8000")
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.env["PYTEST_ADDOPTS"] = "-p outlast" + " -p xdist -p rerunfailures -p timeout" * ("-n" in words)
    ran = project.run(*words)
    assert ran.code == 0 and "2 passed" in ran.out
    project.write("test_red.py", "import os\ndef test_fails(): assert 0\ndef test_dies(): os.abort()")
    ran = project.run(*words)
    assert ran.code == 1 and "2 failed, 2 passed" in ran.out
