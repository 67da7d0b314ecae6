"""What environments, references, defaults and table axes make of a campaign's cells. Nothing runs."""

import math
import textwrap

import pytest

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.config.selection import falls_to
from outlast._campaign.config.templates import fill
from outlast._ledger.campaign.reader import Reader
from outlast._system.errors import BadInput
from outlast._system.quantities import Shard

SITE = """
    environments.gnu = { prepare = "module load gcc", features = ["mpi", "openmp"], env.CC = "gcc" }
    environments.nv = { features = ["mpi", "cuda"] }
    environments.tiny = {}
    partitions.cpu.environments = ["gnu", "tiny"]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text, site=""):
        (tmp_path / "outlast.toml").write_text(textwrap.dedent(text))
        (tmp_path / "site.toml").write_text(textwrap.dedent(site))
        monkeypatch.setenv("OUTLAST_SITE", str(tmp_path / "site.toml"))
        campaign = Campaign(tmp_path / "outlast.toml")
        campaign.check_variables(campaign.cells)
        return campaign

    return load


def digests(campaign):
    """Each cell's fingerprint, and the digest of how it is judged."""
    known = Fingerprints(campaign, Inputs(campaign).read(), Reader.open(campaign.folder.ledger))
    return [(known.of(cell, ""), known.judging(cell)) for cell in campaign.cells]


@pytest.mark.parametrize(
    ("keys", "run", "skipped"),
    [
        ("environments = ['+mpi']", ["gnu", "nv"], []),
        ("environments = ['+mpi -cuda', 'tiny', 'gnu']", ["gnu", "tiny"], []),
        ("environments = ['*'], partition = 'cpu'", ["gnu", "tiny"], []),
        ("environments = ['*'], exclude = [{ environment = 'nv' }]", ["gnu", "tiny"], []),
        ("environments = ['+mpi'], include = [{ n = 1 }]", ["gnu", "nv"], []),
        (
            "environments = ['+mpi', 'nv'], partition = 'cpu'",
            ["gnu"],
            ["cpu does not offer the environment nv"],
        ),
        ("environments = ['+cuda'], partition = 'cpu'", [], ["cpu does not offer the environment nv"]),
        ("environments = ['+rocm', 'gnuu']", [], ["no environment is +rocm", "did you mean `gnu`?"]),
    ],
)
def test_which_environments_a_job_gets(load, keys, run, skipped):
    cells = load(f"jobs.a = {{ run = 'x', {keys} }}", SITE).cells
    assert [cell.texts["environment"] for cell in cells if not cell.unavailable] == run
    reasons = [cell.unavailable for cell in cells if cell.unavailable]
    assert all(words in reason for words, reason in zip(skipped, reasons, strict=True))


def test_nodes_are_listed_though_this_machine_offers_no_environment(load):
    text = "jobs.a = { run = 'x', environments = ['+mpi'], partition = 'cpu', each_node = true }"
    (lister,) = load(text, SITE + "    partitions.local.environments = []").cells
    assert (lister.id, lister.unavailable) == ("a.node[environment=gnu]", None)


def test_a_cell_whose_need_lacks_its_environment_is_skipped(load):
    text = """
        jobs.make = { build = 'x', environments = ['+cuda'] }
        jobs.a = { run = 'x', environments = ['+mpi'], needs = ['make'] }
    """
    _, gnu, nv = load(text, SITE).cells
    assert "no cell in this environment" in gnu.unavailable
    assert [group.cells[0].id for group in nv.needs] == ["make[environment=nv]"]


def test_an_edit_to_an_environment_runs_only_its_cells_again(load):
    text = "jobs.a = { run = 'x', environments = ['+mpi'] }"
    before, after = digests(load(text, SITE)), digests(load(text, SITE.replace("load gcc", "load gcc/14")))
    assert before[0] != after[0] and before[1] == after[1]


def test_a_jobs_env_builds_on_its_environments(load):
    site = "environments.e.env = { CC = 'gcc', PATH = '/gcc:$PATH' }"
    text = "jobs.a = { run = 'x', environments = ['e'], env = { PATH = '/a:${PATH}x', SAY = '$CC $$CC' } }"
    (cell,) = load(text, site).cells
    filled = {name: fill(value.text, {"PATH": "/bin"}) for name, value in cell.spec.env.items()}
    assert filled == {"CC": "gcc", "PATH": "/a:/gcc:/binx", "SAY": "gcc $CC"}


BENCH = r"""
    [jobs.a]
    matrix.n = [1, 2]
    run = 'x'
    metrics.t = { pattern = '(?P<k>\S+) (?P<value>\S+)', by = "k", reference = 100, lower = -0.5, max = 500 }
"""


def entry(**keys):
    return "\n[[references]]\n" + "".join(f"{key} = {value!r}\n" for key, value in keys.items())


@pytest.mark.parametrize(
    ("own", "site", "bounds"),
    [
        ("", "", (50, 500)),
        ("", entry(metric="t", cells="a[n=2]", min=1), (50, 500)),
        ("", entry(metric="t", cells=["a[n=1]"], reference=10), (5, 500)),
        (entry(metric="t", min=90), entry(metric="t", lower=-0.75), (25, 500)),
        (entry(metric="t:8", min=90, max=95), entry(metric="t", min=1), (1, 95)),
        ("", entry(metric="t:8", upper=0.5) + entry(metric="t", reference=10, max=11), (5, 15)),
        ("", entry(metric="t:9", min=1), (50, 500)),
    ],
)
def test_the_site_wins_and_then_the_entry_for_one_key(load, own, site, bounds):
    campaign = load(textwrap.dedent(BENCH) + own, site)
    assert campaign.cells[0].spec.metric("t:8").bounds == bounds and not campaign.idle_entries


def test_a_reference_judges_its_cells_again_and_runs_nothing(load):
    before, after = (digests(load(BENCH, site)) for site in ("", entry(metric="t:8", cells="a[n=1]", min=1)))
    assert before[0][0] == after[0][0] and before[0][1] != after[0][1] and before[1] == after[1]


@pytest.mark.parametrize(
    ("site", "said"),
    [
        (entry(metric="t", cells="a[n=3]", min=1), "site.toml: references[0]: no cell matches `a[n=3]`"),
        (entry(metric="tt", min=1), "none of its cells has the metric `tt`; did you mean `t`?"),
        (entry(metric="wall_time", upper=0.1), "wall_time has no `reference`"),
        (entry(metric="wall_time", reference=1), "wall_time has no `lower` or `upper`"),
        ("expected_failures = [{ cells = 'b', reason = 'x' }]", "expected_failures[0]: no cell matches `b`"),
    ],
)
def test_an_entry_that_does_nothing_is_reported(load, site, said):
    (warning,) = load(BENCH, site).idle_entries
    assert said in warning


def test_defaults_reach_the_jobs_that_can_use_them(load):
    make, a = load("""
        defaults = { timeout = 9, repeats = 3, env = { A = 1, B = 2 }, needs = ["make"], expect = "ok" }
        jobs.make.build = 'x'
        jobs.a = { run = 'x', repeats = 1, env.B = 3, expect = [] }
    """).cells
    assert (make.spec.timeout, make.spec.repeats, make.needs) == (None, 1, ())
    assert (a.spec.timeout, a.spec.repeats, a.spec.expect, len(a.needs)) == (9, 1, [], 1)
    assert {name: value.text for name, value in a.spec.env.items()} == {"A": "1", "B": "3"}


SIZES = """
    [jobs.a]
    matrix.size = [{ nodes = 1, limit = "1m" }, { size = "big", nodes = 4, limit = 90 }, { nodes = 9, limit = 0 }]
    exclude = [{ nodes = 9 }]
    env.N = "$nodes"
    timeout = "$limit"
    run = 'x'
"""


def test_the_fields_of_a_table_are_variables(load):
    campaign = load(SIZES)
    assert {cell.id: cell.spec.timeout for cell in campaign.cells} == {
        "a[size={limit=1m,nodes=1}]": 60,
        "a[size=big]": 90,
    }
    assert campaign.one("a[nodes=4]").variables == {"size": "big", "nodes": "4", "limit": "90"}
    before, after = digests(campaign), digests(load(SIZES.replace("nodes = 4", "nodes = 5")))
    assert before[0] == after[0] and before[1] != after[1]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("jobs.a = { run = 'x', env.URL = '$OUTLAST_PORT_S' }", "only once the run starts"),
        ("jobs.a = { run = 'x', timeout = '$nope' }", r"jobs.a.timeout: \$nope is no axis"),
        ("jobs.a = { run = 'x', matrix.t = ['soon'], timeout = '$t' }", r"timeout: for a\[t=soon\]"),
        (
            "jobs.a = { run = 'x', matrix = { n = [1], s = [{ n = 2 }] } }",
            "field `n` is a variable of another",
        ),
        ("jobs.a = { run = 'x', matrix.s = [{ n = [2] }] }", "jobs.a.matrix.s"),
        ("jobs.a = { run = 'x', matrix.s = [{ 'a b' = 2 }] }", "is no variable name"),
        ("jobs.a = { run = 'x', env.s = { n = 2 } }", "jobs.a.env.s: expected a string"),
        ("jobs.a = { run = 'x', environments = ['gnu +mpi'] }", "neither a name nor features"),
        ("jobs.a = { run = 'x', environments = [' '] }", "neither a name nor features"),
        (
            "jobs.a = { run = 'x', environments = ['a'], matrix.environment = [1] }",
            "which the job has already",
        ),
        ("jobs.a = { run = 'x', each_node = true, matrix.node = [1] }", "which the job has already"),
        ("jobs.a = { build = 'x', services.s.command = 'x' }", "services: applies to `run`"),
        ("jobs.a = { run = 'x', services.s.comand = 'x' }", "did you mean `command`"),
        ("jobs.a = { run = 'x', metrics.m = { pattern = '(.)', by = 'k' } }", "needs two named groups"),
        (
            "jobs.a = { run = 'x', metrics.m = { pattern = '(.)', pick = 'min' } }",
            "none of first, last, least",
        ),
        ("jobs.a = { run = 'x', metrics.wall_time = { min = 2, max = 1 } }", "is above `max`"),
        ("jobs.a.run = 'x'\ndefaults.timout = 1", "defaults.timout: unknown key; did you mean `timeout`"),
        ("jobs.a.run = 'x'\nreferences = [{ metric = 'm' }]", r"references\[0\]: needs one of"),
        ("jobs.a.run = 'x'\npartitions.p.environments = ['gnu']", "unknown environment `gnu`"),
        ("jobs.a.run = 'x'\nexpected_failures = [{ cells = 'a' }]", "reason: is missing"),
    ],
)
def test_mistakes(load, text, said):
    with pytest.raises(BadInput, match=said):
        load(text)


def test_each_cell_is_in_one_shard_and_stays_there(load):
    def shards(count):
        cells = load(f"jobs.a = {{ run = 'x', matrix.n = {list(range(count))} }}").cells
        return {cell.id: [n for n in range(1, 5) if falls_to(cell, Shard(n, 4))] for cell in cells}

    few, many = shards(100), shards(400)
    assert few.items() <= many.items() and all(len(own) == 1 for own in many.values())
    assert all(math.isclose(list(many.values()).count([n]), 100, rel_tol=0.25) for n in range(1, 5))
