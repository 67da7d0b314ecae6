"""`results`, `skip_exit`, axes from a command, and starters for real projects."""

import os
import re
import shutil
from pathlib import Path

import pytest

from campaign.support import Repository, blocks, stand_in_for_make
from harness import REPOSITORY
from report.support import junit_cases, report, verdicts

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")

LISTED = """
    [jobs.make]
    matrix.cc = ["a", "b"]
    build = 'echo "$cc" >> built; cp "names-$cc" "$OUTLAST_STAGE/names"'
    inputs = ["names-*"]
    [jobs.test]
    needs = ["make"]
    matrix.cc = ["a", "b"]
    matrix.name.command = 'echo noise >&2; cat "$OUTLAST_STAGE_MAKE/names"'
    exclude = [{ name = "never" }]
    env.NAME = "$name"
    run = 'echo "$cc $NAME" >> ran; [ "$name" != slow ] || sleep 0.2'
    [jobs.sum]
    needs = ["test"]
    run = 'echo "$OUTLAST_STAGE_TEST" | wc -l > sum'
"""


def test_failed_tests_fail_a_command_that_exits_0_and_are_shown(project):
    project.campaign(blocks("frameworks", "toml")[0].replace("""xml"'""", """xml" > /dev/null || true'"""))
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.write("test_io.py", "def test_reads(): pass\ndef test_writes(): assert 0, '<planted> short'")
    assert "1 of 2 tests failed: test_io.test_writes (AssertionError: <planted>" in project.sweep(75).out
    assert "tests: 1 failed, 1 passed" in project.expect(0, "status").out
    assert [test["outcome"] for test in project.cells()["suite"]["tests"]] == ["passed", "failed"]
    report(project)
    assert verdicts(project) == {
        "suite": ["failure"],
        "test_io.test_reads": [],
        "test_io.test_writes": ["failure"],
    }
    project.write("test_io.py", "def test_reads(): pass\ndef test_writes(): pass")
    project.sweep()
    rows = report(project).follow("suite").rows("tests")
    assert [row[:3] for row in rows] == [["test_io.test_writes", "✕", "✓"], ["test_io.test_reads", "✓", "✓"]]


def test_the_pages_listed_tests_and_a_skip(project):
    project.campaign(
        blocks("frameworks", "toml")[1] + "repeats = 2\n[jobs.after]\nneeds = ['test']\nrun = 'true'"
    )
    script = "case $1 in --list) echo cpu; echo gpu ;; *) echo $1 >> ran; [ $1 = cpu -o -e gpu ] || exit 77 ;; esac"
    project.write("tests", f"#!/bin/sh\n{script}").chmod(0o755)
    stand_in_for_make(project, 'cp tests "$PREFIX"')
    assert project.sweep().out.endswith("4 cells: 4 done, 0 spent, 0 to do (1 of those done skipped)\n")
    project.sweep()
    assert sorted(project.lines("ran")) == ["cpu", "cpu", "gpu"]
    assert project.expect(0, "status").out.endswith("3 passed, 1 skipped\n")
    report(project)
    assert junit_cases(project)["test[name=gpu]"][0].tag == "skipped"
    project.edit("[jobs.after]\nneeds = ['test']\nrun = 'true'", "")
    assert "1 skipped" in project.expect(0, "soak", "--rounds", "1").out
    project.write("gpu")
    assert "2 turns: 2 passed" in project.expect(0, "soak", "--rounds", "1").out


def test_values_are_listed_after_one_build_and_then_run_longest_first(project):
    project.campaign(LISTED, slots=1)
    project.write("names-a", "\ufeff$(x) y\r\n\nslow\nnever\nslow\n")
    project.write("names-b", "one")
    assert "test.name[cc=a]" in project.sweep(0, "--dry-run").out and not project.lines("built")
    project.sweep(0, "--select", "test[cc=b,*")
    project.sweep()
    project.sweep()
    assert project.lines("ran") == ["b one", "a $(x) y", "a slow"] and project.lines("sum") == ["3"]
    assert sorted(project.lines("built")) == ["a", "b"] and len(project.cells()) == 6
    assert project.folders("stages") == []
    project.write("names-a", "$(x) y\nslow\nnew")
    project.sweep(0, "--select", "test[cc=a,*")
    assert project.lines("ran")[3:] == ["a new", "a slow", "a $(x) y"]


@pytest.mark.parametrize(
    ("command", "said"), [("true", "printed nothing"), ("echo a; false", "exit status 1")]
)
def test_a_list_that_fails_is_no_pass_even_after_one_that_did_not(project, command, said):
    project.campaign(
        "jobs.a = { matrix.n.command = '. ./list', run = 'true', max_tries = 2 }\njobs.b.run = 'true'"
    )
    project.write("list", command)
    assert "could not list a.n" in project.expect(1, "soak", "--rounds", "1").out
    project.write("list", "echo 1")
    project.sweep()
    project.write("list", command)
    assert said in project.sweep(75).out
    project.sweep(1)
    assert project.states() == {"a.n": "spent", "a[n=1]": "passed", "b": "passed"}


def test_soak_follows_a_list_from_commit_to_commit(project):
    project.campaign("""
        source.repo = "upstream"
        [jobs.a]
        matrix.n.command = 'ls "$OUTLAST_CHECKOUT"'
        run = 'test -e "$OUTLAST_CHECKOUT/$n"; echo "$n" >> ran'
    """)
    upstream = Repository(project)
    upstream.commit(old="", kept="")
    project.expect(0, "soak", "--rounds", "1")
    upstream.git("rm", "old")
    upstream.commit(new="")
    assert "4 turns: 4 passed" in project.expect(0, "soak", "--rounds", "2").out
    assert sorted(project.lines("ran")) == ["kept"] * 3 + ["new"] * 2 + ["old"]


@needs_cmake
def test_the_ctest_example(project):
    shutil.copytree(REPOSITORY / "examples/ctest", project.root, dirs_exist_ok=True)
    assert project.run("sh", "history.sh").code == 0
    assert "1 of 1 test failed: wraps" in project.sweep(75).out
    cells = {
        cell["params"].get("name"): (cell["state"], cell["failed_tries"]) for cell in project.cells().values()
    }
    assert cells == {
        None: ("passed", 0),
        "fills": ("passed", 0),
        "wraps": ("failed", 2),
        "cold_start": ("passed", 1),
        "huge_pages": ("skipped", 0),
    }
    assert "Wrap with a mask" in project.expect(0, "bisect", "test[name=wraps]", "--good", "v1").out


@needs_cmake
@pytest.mark.skipif(not Path("/usr/include/gtest").exists(), reason="needs GoogleTest")
def test_init_in_a_project_with_googletest(project):
    project.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.21)
        project(p CXX)
        enable_testing()
        include(GoogleTest)
        add_executable(t src/t.cc)
        target_link_libraries(t gtest gtest_main pthread)
        gtest_discover_tests(t)
        add_test(NAME "c++_(a|b)" COMMAND true)
        add_test(NAME unbuilt COMMAND nowhere)
        """,
    )
    project.write(
        "src/t.cc",
        """
        #include <gtest/gtest.h>
        TEST(io, read) {}
        TEST(io, reads_twice) { EXPECT_EQ(1, 2); }
        TEST(io, gpu) { GTEST_SKIP(); }
        TEST(io, DISABLED_old) {}
        """,
    )
    project.write("build/CMakeCache.txt")
    assert "CMake project" in project.expect(0, "init").out
    assert 'inputs = ["CMakeLists.txt", "src"]' in project.read("outlast.toml")
    whole = """'"$OUTLAST_STAGE_BUILD/t" --gtest_output="xml:$OUTLAST_OUTPUT/"'"""
    project.edit(
        "[jobs.test]", f"[jobs.whole]\nneeds = ['build']\nrun = {whole}\nresults = '*.xml'\n[jobs.test]"
    )
    project.sweep(75)
    cells = project.cells()
    assert {cell["params"]["test"]: cell["state"] for cell in cells.values() if cell["params"]} == {
        "io.read": "passed",
        "io.reads_twice": "failed",
        "io.gpu": "skipped",
        "c++_(a|b)": "passed",
        "unbuilt": "failed",
    }
    assert [test["outcome"] for test in cells["whole"]["tests"]] == ["passed", "failed", "skipped", "skipped"]
    assert re.match(r"1 of 4 tests failed: io.reads_twice \(.*Expected equality", cells["whole"]["reason"])


def by_test(project):
    cells = (cell for cell in project.cells().values() if cell["params"])
    return {cell["params"]["test"]: (cell["state"], cell["failed_tries"]) for cell in cells}


@needs_cmake
def test_init_keeps_ctests_fixtures_order_locks_and_timeouts(project):
    # Each test notes that it is running, and fails if it sees one that it must not overlap.
    project.write(
        "t.sh", 'touch "on-$1"; sleep 0.2; seen=$(ls -d on-$2 2>/dev/null); rm "on-$1"; [ "$seen" = "on-$1" ]'
    )
    project.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.21)
        project(p NONE)
        enable_testing()
        function(test name script)
            add_test(NAME ${name} COMMAND sh -c "${script}")
            set_tests_properties(${name} PROPERTIES TIMEOUT 60 ${ARGN})
        endfunction()
        set(t "sh ${CMAKE_SOURCE_DIR}/t.sh")
        test(off false DISABLED ON)
        test(down "rmdir db" FIXTURES_CLEANUP db)
        test(up "mkdir db" FIXTURES_SETUP db)
        test(reads "sleep 0.2 && test -d db" FIXTURES_REQUIRED db)
        test(writes "sleep 0.2 && test -d db" FIXTURES_REQUIRED db)
        test(decode "rm coded" DEPENDS encode)
        test(encode "sleep 0.2 && mkdir once && touch coded" DEPENDS off)
        test(gpu1 "${t} gpu1 'gpu*'" RESOURCE_LOCK gpu)
        test(gpu2 "${t} gpu2 'gpu*'" RESOURCE_LOCK gpu)
        test(serial "${t} serial '*'" RUN_SERIAL ON)
        test(plain "${t} plain plain" FIXTURES_REQUIRED nobody_provides)
        test(wide "${t} wide '*'" PROCESSORS 8)
        test(hangs "sleep 60" TIMEOUT 0.3)
        """,
    )
    project.expect(0, "init")
    project.edit('"$(nproc)" \\', "4 \\")
    project.edit("retries = 1", "[partitions.local]\nmax_jobs = 8")
    project.sweep(75)
    passed = ["reads + writes", "decode + encode", "gpu1", "gpu2", "serial", "plain", "wide"]
    assert by_test(project) == dict.fromkeys(passed, ("passed", 0)) | {"hangs": ("failed", 1)}


@pytest.mark.skipif(not shutil.which("cargo"), reason="needs Cargo")
def test_init_in_a_cargo_project_with_targets_that_have_no_harness(project):
    for name in ("CARGO_HOME", "RUSTUP_HOME"):  # the project has a home of its own
        project.env[name] = os.environ.get(name) or str(Path.home() / f".{name.partition('_')[0].lower()}")
    targets = "".join(f"[[test]]\nname = '{name}'\nharness = false\n" for name in ("smoke", "fine"))
    project.write("Cargo.toml", f"[package]\nname = 'p'\nversion = '0.1.0'\nedition = '2021'\n{targets}")
    project.write("src/lib.rs", "/// ```\n/// assert!(true);\n/// ```\npub fn f() {}\n#[test] fn area() {}")
    project.write("tests/api.rs", "#[test] fn area() { panic!() }\n#[test] #[ignore] fn slow() {}")
    project.write("tests/smoke.rs", "fn main() { std::process::exit(77) }")
    project.write("tests/fine.rs", 'fn main() { std::fs::create_dir("once").unwrap() }')
    project.expect(0, "init")
    project.sweep(75)
    assert by_test(project) == {
        "lib/area": ("passed", 0),
        "test/api/area": ("failed", 2),
        "test/api/slow": ("skipped", 0),
        "test/fine": ("passed", 0),
        "test/smoke": ("failed", 2),
        "doc": ("passed", 0),
    }
