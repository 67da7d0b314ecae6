"""Campaigns that are written the obvious way get no pass that is not one, and get to their end."""

import re
import resource
import signal

import pytest

from report.support import junit_cases


def test_a_server_that_dies_during_the_run_fails_it(project):
    project.campaign("""
        [jobs.a]
        matrix.signal = ["CONT", "TERM", "SEGV", "KILL", "USR1", "USR2"]
        setup = '''
        ulimit -c 0; cd "$OUTLAST_TMP"; mkfifo socket
        sh -c 'trap "exit 0" USR1; trap "exit 3" USR2; echo $$ > pid; exec 3> socket
            while :; do sleep 0.02 3>&-; done' &
        '''
        run = 'cd "$OUTLAST_TMP"; exec < socket; kill -$signal $(cat pid); test $signal = CONT || cat'
        teardown = 'kill -KILL $(cat "$OUTLAST_TMP/pid") || true'
    """)
    project.sweep(75)
    how = [
        cell["reason"] and re.sub(".*running, | during the run", "", cell["reason"])
        for cell in project.cells().values()
    ]
    assert how == [
        None,
        None,
        "was killed by SIGSEGV",
        "was killed by SIGKILL",
        None,
        "ended with exit status 3",
    ]


def test_a_jobs_prepare_is_in_the_shell_of_every_command(project):
    note = 'echo "$FROM $(ulimit -n) ${PWD##*/}" >> ../seen'
    stages = "\n".join(
        f"{key} = '{note}'" for key in ("build", "setup", "run", "teardown", "check", "cleanup")
    )
    project.write("below/.keep")
    project.campaign(f"""
partitions.local.prepare = "export FROM=partition"
[jobs.a]
matrix.n.command = '{note}; echo 1'
prepare = ['export FROM=$FROM-job', 'ulimit -n 99', 'cd below']
{stages}
[jobs.python]
shell = "python"
prepare = 'cd below'
run = 'import os; assert os.environ["FROM"] == "partition" and os.path.exists(".keep")'
    """)
    project.sweep()
    assert len(project.lines("seen")) >= 7 and set(project.lines("seen")) == {"partition-job 99 below"}


@pytest.mark.parametrize(
    "key", ["env.A = '$NAMED'", "workdir = '$NAMED'", "ladder = [{ env.A = '${NAMED}' }]"]
)
def test_a_pass_holds_only_for_the_values_of_the_variables_that_it_names(project, key):
    project.campaign(f"[jobs.a]\n{key}\nrun = 'true'")
    for value, runs in ((".", True), ("./", True), (".", False)):
        out = project.sweep(env=project.env | {"NAMED": value, "OTHER": str(runs)}).out
        assert ("Nothing ran: the passes are " not in out) == runs
    out = project.expect(0, "status").out
    assert "1 passed" in out and "other values of $NAMED" in out


@pytest.mark.parametrize("pattern", ["src/*", "s?c", "src/*/", "*/lib"])
def test_inputs_count_below_a_matched_folder_and_with_their_run_bits(project, pattern):
    project.campaign(f"[jobs.a]\ninputs = ['{pattern}']\nrun = 'src/lib/deep/t.sh'")
    (script := project.write("src/lib/deep/t.sh", "true")).chmod(0o755)
    project.sweep()
    script.chmod(0o644)
    project.sweep(75)
    script.chmod(0o755)
    assert project.states() == {"a": "passed"}
    script.write_text("false")
    project.sweep(75)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("run = 'true', partition = 'cluster', idle = 1", "idle"),
        ("build = 'true', idle = 0", "idle"),
        ("run = 'true', idle_timeout = 1", "idle_timeout"),
        ("build = 'true', timeout = 1", "timeout"),
        ("build = 'true', partition = 'cluster'", "partition"),
        ("run = 'true', build_timeout = 1", "build_timeout"),
        ("run = 'true', options = ['-N2']", "options"),
        ("build = 'true', build_options = ['-N2']", "build_options"),
    ],
)
def test_a_key_that_can_do_nothing_is_refused(project, keys, named):
    project.campaign(f"partitions.cluster.scheduler = 'slurm'\njobs.a = {{ {keys} }}")
    assert f"jobs.a.{named}: " in project.sweep(2).out


def test_sweeps_that_are_cut_short_on_a_busy_branch_reach_every_cell(project, upstream):
    project.campaign(
        """
        source.repo = "upstream"
        jobs.lib = { matrix.n = [1, 2, 3], build = "true" }
        [jobs.a]
        needs = ["lib"]
        matrix.n = [1, 2, 3]
        run = 'if mkdir "$OUTLAST_COMMIT"; then echo $n >> ran; else echo >> held; sleep 300; fi'
        """,
        slots=1,
    )
    for count in range(1, 5):
        upstream.commit()
        runner = project.start_outlast("run")
        project.await_lines("held", count)
        project.stop(runner, signal.SIGTERM)
    assert project.lines("ran") == ["1", "2", "3", "1"]


def test_a_restart_loop_ends_on_a_busy_branch_and_a_fix_still_gets_its_try(project, upstream):
    project.campaign("""
        source.repo = "upstream"
        jobs.a = { repeats = 2, max_tries = 3, run = 'test $OUTLAST_REPEAT = 1 || test -e "$OUTLAST_CHECKOUT/fix"' }
    """)
    for code in (75, 75, 1, 1):
        upstream.commit()
        project.sweep(code)
    upstream.commit(fix="")
    project.sweep()
    assert project.cells()["a"]["tries"] == 0


def test_cells_are_named_by_any_of_their_axes_in_any_order(project):
    project.campaign("""
        [jobs.a]
        matrix = { x = [1, 12], y = ["p,q", "r"] }
        include = [{ x = 1 }]
        run = 'echo "$OUTLAST_CELL"'
    """)
    project.sweep()
    assert list(project.cells("--select", "a[y=r]")) == ["a[x=1,y=r]", "a[x=12,y=r]"]
    assert len(project.cells("--select", "*[y=*, x=1]")) == 2
    for name, meant in {"a[y=p,q,x=12]": "a[x=12,y=p,q]", "a[x=1]": "a[x=1]"}.items():
        assert project.expect(0, "logs", name).out == f"{meant}\n"
    assert "matches 2 cells" in project.expect(2, "logs", "a[x=12]").out
    assert "no cell" in project.expect(2, "logs", "a[z=1]").out


def test_a_report_reads_several_states_together_and_loses_no_failure(project):
    project.campaign("""
        [jobs.a]
        matrix.n.command = 'seq 3'
        run = 'echo "said $n by $WHO"; test "$n $WHO" != "2 first"'
    """)
    for who, code, cells in (("first", 75, "12"), ("second", 0, "23")):
        picks = [f"--select=a[n={n}]" for n in cells]
        project.sweep(code, "--state", who, *picks, env=project.env | {"WHO": who})
    for order in (("first", "second"), ("second", "first")):
        states = [f"--state={who}" for who in order]
        project.expect(0, "report", *states, "--junit=junit.xml", "--html=site", "--csv=all.csv")
        cases = junit_cases(project)
        assert [[each.tag for each in case] for case in cases.values()] == [[], ["failure"], []]
        assert "said 2 by first" in cases["a[n=2]"][0].text and project.read("all.csv").count(",run,") == 4
    assert "holds no" in project.expect(2, "report", "--state=nowhere", "--state=first", "--csv=all.csv").out


def test_limits_of_the_machine_and_of_the_file_are_named(project):
    def limited(kind, amount):
        return {"preexec_fn": lambda: resource.setrlimit(kind, (amount, amount))}

    project.campaign("jobs.a.run = 'true'")
    assert "`ulimit -n` is 12" in project.sweep(4, **limited(resource.RLIMIT_NOFILE, 12)).out
    ran = project.run("sh", "-c", "mkdir gone; cd gone; rmdir ../gone; outlast run")
    assert ran.code == 4 and "working folder has been deleted" in ran.out
    project.write("large.xml", "<testsuite>" + "<testcase name='t'/>" * 1_500_000 + "</testsuite>")
    small = limited(resource.RLIMIT_DATA, 100_000_000)
    assert "out of memory" in project.expect(4, "merge", "all.xml", "large.xml", **small).out
    for part in ("a", " 'a' ", '"a.\\""'):
        project.campaign(f"{'.'.join([part] * 20_000)} = 1")
        assert "over 100 dotted parts" in project.sweep(2, **small).out


def test_an_ambiguous_number_is_settled_without_another_run(project):
    project.campaign("[jobs.a]\nrun = 'echo >> ran; echo 1,412'\nmetrics.ns = { pattern = '(.+)' }")
    assert 'decimal = "." or ","' in project.sweep(75).out
    for old, new, value in ((" }", ", decimal = '.' }", 1412), ("= '.'", "= ','", 1.412)):
        project.edit(old, new)
        project.sweep()
        assert project.cells()["a"]["metrics"]["ns"]["median"] == value
    assert len(project.lines("ran")) == 1
