"""The campaign file: what it expands to, and how mistakes in it are named."""

import json
import tomllib

import jsonschema
import pytest

from harness import REPOSITORY
from outlast._campaign.config import spec
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.config.job import Breaker, Job, Need, Rung
from outlast._campaign.config.metrics import Metric
from outlast._ledger.campaign.reader import Reader
from outlast._system.errors import BadInput
from seeds import any_bytes, any_text, seeded

JOB = "[jobs.a]\nrun = 'touch ran'\n"


def load(folder, content):
    """All that `run` does with a file before it touches the ledger."""
    file = folder / "outlast.toml"
    file.unlink(missing_ok=True)  # far quicker than writing over it
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    campaign = Campaign(file)
    campaign.check_variables(campaign.cells)
    return campaign, Fingerprints(campaign, Inputs(campaign).read(), Reader.open(campaign.folder.ledger))


def fingerprints(folder, content):
    campaign, known = load(folder, content)
    return {cell.id: known.of(cell, "") for cell in campaign.cells}


def test_the_matrix_goes_in_written_order_less_exclude_plus_include(project):
    project.campaign("""
        [jobs.bench]
        matrix.threads = [2, 1]
        matrix.engine = ["x", "y"]
        matrix.fast = [true]
        exclude = [{ engine = "y", threads = 1 }]
        include = [{ engine = "z", python = 3.10 }]
        run = "touch ran"
        [jobs.lint]
        run = "touch ran"
    """)
    assert project.sweep(0, "--dry-run").out.splitlines()[:-1] == [
        "bench[engine=x,fast=true,threads=2]",
        "bench[engine=y,fast=true,threads=2]",
        "bench[engine=x,fast=true,threads=1]",
        "bench[engine=z,python=3.10]",
        "lint",
    ]
    assert [path.name for path in project.root.iterdir()] == ["outlast.toml"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "jobs: is missing"),
        ("[jobs.a", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (JOB + "run = 'twice'\n", "line 3"),
        (JOB + "repeats =\xa03", r"(at line 3, column 10): 'repeats =\xa03'"),
        ("[job.a]\nrun = 'x'", "job: unknown key; did you mean `jobs`?"),
        (JOB + "timout = 1", "jobs.a.timout: unknown key; did you mean `timeout`?"),
        (JOB + "[jobs.b]\nrun = 'x'\nmetrics.m = { patern = 'x' }", "jobs.b.metrics.m.patern: unknown key"),
        (JOB + "repeats = '3'", "jobs.a.repeats: expected `int`, got `str`"),
        (JOB + "repeats = 0", "jobs.a.repeats"),
        (JOB + "timeout = '5 parsecs'", "jobs.a.timeout: '5 parsecs' is not a duration"),
        (JOB + "timeout = -1", "jobs.a.timeout"),
        (JOB + "ladder = [{ timeout = true }]", "jobs.a.ladder[0].timeout"),
        (JOB + "ladder = [{}, {}]", "the next rung could never run"),
        ("[jobs.a]\nrepeats = 2", "`build`, `run` or both"),
        ("[jobs.a]\nbuild = 'x'\nexpect = 'y'", "jobs.a.expect: applies to `run`"),
        ("[jobs.'a/b']\nrun = 'x'", "jobs.a/b"),
        ("[jobs.a-b]\nrun = 'x'\n[jobs.a_b]\nrun = 'x'", "would share its variables"),
        (JOB + "needs = ['a']", "a cycle: a needs a"),
        (JOB + "needs = ['lbi']\n[jobs.lib]\nrun = 'x'", "unknown job `lbi`; did you mean `lib`?"),
        (JOB + "matrix.n = [1]\nneeds = ['b']\n[jobs.b]\nmatrix.n = [2]\nrun = 'x'", "matches a[n=1]"),
        (JOB + "needs = [{ job = 'b', where.n = 1 }]\n[jobs.b]\nrun = 'x'", "`b` has no axis `n`"),
        (JOB + "partition = 'locl'", "unknown partition `locl`; did you mean `local`?"),
        (JOB + "[partitions.p]\nscheduler = 'pbs'", "partitions.p.scheduler"),
        (JOB + "matrix.n = []", "jobs.a.matrix.n: an axis needs at least one value"),
        (JOB + "matrix.n = 3", "jobs.a.matrix.n"),
        (JOB + "matrix.n = [[1]]", "jobs.a.matrix.n[0]"),
        (JOB + "matrix.n = [2024-01-01]", "jobs.a.matrix.n[0]"),
        (JOB + "matrix.n = [1, '1']", "duplicate cell a[n=1]"),
        (JOB + "matrix.n = [1]\ninclude = [{ n = 1 }]", "jobs.a.include: duplicate cell"),
        (JOB + "matrix.n = [1]\nexclude = [{ n = 1 }]", "leaves no cells"),
        (JOB + "matrix.n = [1]\nexclude = [{ m = 1 }]", "unknown axis `m`"),
        (JOB + "matrix.my-axis = [1]", "jobs.a.matrix.my-axis: is no variable name"),
        (JOB + "env.OUTLAST_CELL = 'x'", "outlast's own"),
        (JOB + 'env.X = "\\u0000"', "jobs.a.env.X: holds a NUL"),
        (JOB + "env.X = '$NO_SUCH_NAME'", "jobs.a.env.X: $NO_SUCH_NAME"),
        (JOB + "workdir = '$(pwd)'", "jobs.a.workdir"),
        (JOB + "inputs = ['*.c']", "jobs.a.inputs: `*.c` matches no file"),
        (JOB + "inputs = ['']", "jobs.a.inputs[0]"),
        (JOB + "expect = '('", "jobs.a.expect"),
        (JOB + "reject = '[[:digit:]]'", "jobs.a.reject"),
        (JOB + 'reject = "\\berror\\b"', "single quotes"),
        (JOB + "metrics.m.pattern = 'x'", "needs a group"),
        (JOB + "metrics.m = {}", "needs a `pattern` or a `file`"),
        (JOB + "metrics.m = { pattern = '(x)', file = 'r' }", "not both"),
        (JOB + "metrics.m.file = '$OUTLAST_OUTPUT/r.json'", "is a path below"),
        (JOB + "metrics.m.key = 'a'", "`file`, which is missing"),
        (JOB + "metrics.wall_time.better = 'less'", "better: 'less' is neither 'higher' nor 'lower'"),
        (JOB + "metrics.wall_time.judge = 'mean'", "neither 'each' nor 'median'"),
        (JOB + "metrics.wall_time.threshold = 5", "0.05 is 5%"),
        (JOB + "precision = 0.1", "needs a metric"),
        (JOB + "results = '/tmp/*.xml'", "is a path below"),
        (JOB + "skip_exit = 0", "skip_exit"),
        (JOB + "matrix.t.comand = 'ls'", "did you mean `command`"),
        (JOB + "matrix = { s.command = 'ls', t.command = 'ls' }", "only one axis"),
        (JOB + "matrix.t.command = 'ls'\npartition = '$t'", "cannot choose the partition"),
        (
            JOB + "matrix.t.command = 'ls'\n[jobs.z]\nneeds = ['a']\nmatrix.t = [1]\nrun = 'x'",
            "cannot join on `t`",
        ),
        (JOB + "precision = 2", "between 0 and 1"),
        (JOB + "max_repeats = 9", "`precision`, which is missing"),
        (JOB + "[notify]\ncommand = 'x'\non = ['fail']", "notify.on[0]: 'fail' is none of failed, recovered"),
        (JOB + "metrics.m = { pattern = '(x)', lower = -0.1 }", "`reference`, which is missing"),
        (JOB + "metrics.m = { pattern = '(x)', reference = 1, lower = 0.9 }", "lower: is at most 0"),
        (JOB + "metrics.m = { pattern = '(x)', reference = nan }", "finite"),
        (JOB + "breaker.axis = 'n'", "jobs.a.breaker.axis"),
        (JOB + "uses.gpu = 1", "partitions.local.resources has no `gpu`"),
        (JOB + "uses.ram = '2GB'\n[partitions.local]\nresources.ram = '1GB'", "jobs.a.uses.ram: is more"),
        (JOB + "shell = ''", "jobs.a.shell"),
        (JOB + "".join(f"matrix.{axis} = {list(range(101))}\n" for axis in "xyz"), "at most 1,000,000 cells"),
        (JOB + "#" * 10_000_000, "at most 10 MB"),
        (JOB.encode("utf-16"), "save the file as UTF-8"),
        (JOB.encode() + "# größe".encode("latin-1"), "line 3 is not UTF-8"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_mistake_is_named(tmp_path, text, said):
    with pytest.raises(BadInput) as refusal:
        load(tmp_path, text)
    assert str(refusal.value).startswith(f"{tmp_path}/outlast.toml: ") and said in str(refusal.value)


@pytest.mark.parametrize("command", ["run", "soak", "status", "logs a", "bisect a", "prune --keep 1d"])
def test_every_command_refuses_a_bad_file_in_one_line(project, command):
    project.campaign(JOB + "timout = 1")
    assert len(project.expect(2, *command.split()).out.splitlines()) == 1
    assert [path.name for path in project.root.iterdir()] == ["outlast.toml"]


def test_a_missing_file_or_a_folder(project):
    assert "outlast init" in project.sweep(2).out
    assert "directory" in project.sweep(2, ".").out


CLEAN = "[jobs.a]\nmatrix.v = ['größe']\nrun = '''\necho \"$v\" \\\n  > seen\n'''\ntimeout = '90s'\n"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
        "\n\n# a title\n" + CLEAN.replace(" = ", "\t=\t").replace("]\n", "]  \n"),
        *(CLEAN.replace("'90s'", each) for each in ("90", "'1.5m'", "'1m 30s'", "'90 seconds'", "'90S'")),
    ],
    ids=range(9),
)
def test_a_file_as_people_save_it_is_the_same_campaign(tmp_path, saved):
    assert fingerprints(tmp_path, saved) == fingerprints(tmp_path, CLEAN)
    assert load(tmp_path, saved)[0].spec.jobs["a"].timeout == 90


DEFINED = """
[partitions.local]
prepare = ["umask 22"]
max_jobs = 2
[partitions.other]
[jobs.lib]
build = "make"
[jobs.a]
needs = ["lib"]
run = "bench"
env = { A = "1", B = "2" }
expect = ["x", "y"]
ladder = [{ timeout = 1, env.F = 1 }, { env.F = 2 }]
metrics.m = { pattern = "(.)", reference = 1, lower = -0.1 }
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"make"', '"make all"'),
        ('"bench"', '"bench -q"'),
        ("umask 22", "umask 77"),
        ('B = "2"', 'B = "3"'),
        ("env.F = 2", "env.F = 3"),
        *(
            ("needs =", f"{key}\nneeds =")
            for key in (
                *(f"{name} = 'x'" for name in ("build", "setup", "teardown", "check", "workdir")),
                "shell = 'bash'",
                "prepare = 'ulimit -s 9'",
                "partition = 'other'",
                "inputs = ['outlast.toml']",
            )
        ),
    ],
)
def test_what_can_change_a_result_makes_a_new_cell(tmp_path, old, new):
    assert fingerprints(tmp_path, DEFINED.replace(old, new))["a"] != fingerprints(tmp_path, DEFINED)["a"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("max_jobs = 2", "max_jobs = 9"),
        ('A = "1", B = "2"', "B = 2, A = 1"),
        ('"x", "y"', '"y", "x"'),
        ("timeout = 1", "timeout = 2"),
        ('"y"]', '"z"]'),
        ("-0.1", "-0.2"),
        ('"(.)"', '"(..)", unit = "s", better = "lower"'),
        *(
            ("needs =", f"{key}\nneeds =")
            for key in (
                *(f"{name} = 7" for name in ("timeout", "repeats", "retries", "max_tries")),
                "exclusive = true",
                "keep = true",
                "reject = 'x'",
                "warmup = 2",
                "interleave = true",
                "precision = 0.1",
                "idle = 1",
                "shell = '/bin/sh'",
            )
        ),
    ],
)
def test_limits_judging_scheduling_and_order_do_not(tmp_path, old, new):
    assert old in DEFINED
    assert fingerprints(tmp_path, DEFINED.replace(old, new)) == fingerprints(tmp_path, DEFINED)


def test_the_schema_takes_every_example_and_no_misspelt_key(project):
    schema = json.loads(project.expect(0, "schema").out)
    project.expect(0, "init")
    for file in (project.root / "outlast.toml", *REPOSITORY.glob("examples/*/outlast.toml")):
        jsonschema.validate(tomllib.loads(file.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomllib.loads(JOB + "timout = 1"), schema)


# Fuzzing

TABLES = (Job, spec.Partition, Metric, Rung, Breaker, Need, spec.Source)
WORDS = [
    "a",
    "b",
    "n",
    "local",
    "slurm",
    "$n",
    "${",
    "$",
    "(.)",
    "(",
    "1h",
    "4GiB",
    "*",
    "**x",
    "'",
    "",
    "x" * 300,
]
KEYS = [*(key for table in TABLES for key in table.__struct_fields__), "a", "n"]
ODD = ["true", "1.5", "-0.0", "inf", "nan", "1e999", "0xff", "9" * 400, "9" * 5000, "1979-05-27", "07:32:00"]


def quoted(text):
    return json.dumps(text, ensure_ascii=False)


def any_word(random):
    return random.choice([random.choice(WORDS), any_text(random, 5)])


def any_value(random, depth=2):
    """As TOML."""
    kind, items = random.randrange(5 if depth else 3), range(random.randint(0, 3))
    if kind == 3:
        return f"[{', '.join(any_value(random, depth - 1) for _ in items)}]"
    if kind == 4:
        keys = dict.fromkeys(random.choice([random.choice(KEYS), any_word(random)]) for _ in items)
        return "{" + ", ".join(f"{quoted(key)} = {any_value(random, depth - 1)}" for key in keys) + "}"
    return [quoted(any_word(random)), str(random.randint(-1, 3)), random.choice(ODD)][kind]


def loads_or_is_refused(folder, content):
    try:
        assert load(folder, content)[0].cells
    except BadInput as refusal:
        assert str(refusal).startswith(f"{folder}/outlast.toml: ")


def test_any_value_of_any_key(tmp_path):
    base = "jobs.a.run = 'x'\njobs.a.matrix.n = [1, 2]\njobs.b.build = 'x'\n"
    keys = [
        *(f"jobs.a.{key}" for key in Job.__struct_fields__),
        *(f"jobs.a.metrics.m.{key}" for key in Metric.__struct_fields__),
        *(f"partitions.local.{key}" for key in spec.Partition.__struct_fields__),
        *("jobs.a.env.X", "jobs.a.matrix.m", "jobs.a.uses.x", "jobs.c", "source", "source.repo"),
    ]
    for random in seeded(400):
        words = [any_word(random) for _ in range(random.randint(0, 2))]
        value = any_value(random) if random.random() < 0.7 else quoted(words)
        loads_or_is_refused(tmp_path, f"{base}{random.choice(keys)} = {value}")


def test_any_slip_of_the_hand(tmp_path):
    for random in seeded(400):
        start, length = random.randint(0, len(DEFINED)), random.randint(0, 12)
        typed = random.choice([any_bytes(random, 3), any_word(random).encode()])
        loads_or_is_refused(tmp_path, DEFINED[:start].encode() + typed + DEFINED[start + length :].encode())
