import re
from xml.etree import ElementTree

import pytest

from outlast._campaign.config.campaign import Campaign
from outlast._report.campaign import plots
from outlast._report.campaign.history import History
from outlast._report.campaign.results import Results
from outlast._report.charts import Chart, Point, Series, on_one_scale
from outlast._report.drawing import draw
from outlast._report.gallery import MOST_CHARTS, Gallery
from outlast._report.site import Site
from report.support import report, text_of

BENCH = """
    [jobs.bench]
    matrix.threads = [1, 2, 4]
    matrix.engine = ["steady", "jumpy"]
    repeats = 3
    run = '''
    test "$engine $threads" != "$(cat broken)"
    if [ $engine = jumpy ]; then echo ops=$((100 * OUTLAST_REPEAT)); else echo ops=$((100 * threads)); fi
    '''
    metrics.ops = { pattern = 'ops=(\\S+)', unit = "ops/s", reference = 200, lower = -0.5, upper = 1.5 }
"""
OPEN = (float("-inf"), float("inf"))


def load(project):
    results = Results(Campaign(project.root / "outlast.toml"))
    return results, History(results)


def chart_of(*points, scale="linear", reference=None, bounds=OPEN):
    return Chart("m by x", "", "x", "m", scale, [], [Series("", list(points))], reference, bounds)


def test_charts_hold_medians_spreads_and_gaps(project):
    project.campaign(BENCH)
    for broken, code in (("", 0), ("steady 2", 75)):
        project.write("broken", broken)
        project.sweep(code, "--fresh")
    results, history = load(project)
    (across,) = plots.across(results.records, "ops")
    assert (across.x_label, across.reference, across.bounds) == ("threads", 200, (100, 500))
    assert [each._replace(cells=()) for each in across.series] == [
        Series("engine=steady", [Point(1, 100, 100, 100), Point(2, None), Point(4, 400, 400, 400)]),
        Series("engine=jumpy", [Point(threads, 200, 100, 300, noisy=True) for threads in (1, 2, 4)]),
    ]
    broken = results.by_id["bench[engine=steady,threads=2]"]
    (past,) = plots.over_time([broken], "ops", history, {})
    assert past.points == [Point(0, 200, 200, 200), Point(1, None)]

    job = report(project, page="job-bench.html")
    assert [row[2] for row in job.rows("cells")[:3]] == ["100 ops/s ±0%", "200 ops/s ±50% noisy", "—"]
    assert len(job.part("metrics").findall(".//img")) == 2
    for words in ("range of repeats", "ringed: noisy", "no value", "dashed: reference", "shaded: allowed"):
        assert words in job.text("metrics")
    assert job.follow(broken.cell.id).part("metrics").find(".//img") is not None

    drawn = {path: path.stat().st_ino for path in project.root.glob("site/charts/*")}
    report(project)
    assert drawn == {path: path.stat().st_ino for path in project.root.glob("site/charts/*")}


def test_cells_that_passed_on_different_rungs_are_on_different_charts(project):
    project.campaign("""
        [jobs.a]
        matrix.size = [1, 2, 3]
        ladder = [{ timeout = 1, env.ms = 100 }, { timeout = 60, env.ms = 1 }]
        run = '[ "$size $OUTLAST_RUNG" != "3 1" ] || sleep 60; echo "$((ms * size))"'
        metrics.ms.pattern = '(.+)'
    """)
    project.sweep()
    charts = plots.across(load(project)[0].records, "ms")
    assert {chart.subtitle: [point.median for point in chart.points] for chart in charts} == {
        "rung 1": [100, 200, None],
        "rung 2": [None, None, 3],
    }


def test_values_in_another_unit_are_not_drawn_as_these(project):
    project.campaign("[jobs.a]\nrun = 'echo t=5'\nmetrics.t = { pattern = 't=(.)', unit = 's' }")
    project.sweep()
    project.edit("'s'", "'ms'")
    for old, new in (("t=5", "t=5 "), ("t=5", "t=6")):
        project.edit(old, new)
        project.sweep()
    results, history = load(project)
    (chart,) = plots.over_time(results.records, "t", history, {})
    assert [(point.median, point.stale) for point in chart.points] == [(None, False), (5, True), (6, False)]


def test_values_of_another_rung_are_not_drawn_as_these(project):
    project.campaign("""
        [jobs.a]
        run = 'test $OUTLAST_RUNG -ge 1 || sleep 600; echo t=$((9 - OUTLAST_RUNG))'
        ladder = [{ timeout = "1s" }, { timeout = "1m" }]
        metrics.t.pattern = 't=(.)'
    """)
    project.sweep()
    project.edit("-ge 1", "-ge 2")
    project.sweep()
    results, history = load(project)
    (chart,) = plots.over_time(results.records, "t", history, {})
    assert [point.median for point in chart.points] == [None, 7]


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ("[1, 2, 4, 64]", "log"),
        (str(list(range(1, 30))), "linear"),
        ("[8, 0, -1]", "linear"),
        ("[3.9, 3.10, 3.11]", "names"),
        ("[1, 'auto']", "names"),
        ("[true, false]", "names"),
        ("[1, 1.0]", "names"),
        (f"[1, {10**400}]", "names"),
    ],
    ids=lambda value: value[:20],
)
def test_only_numbers_get_a_numeric_axis(project, values, scale):
    project.campaign(f"jobs.a = {{ matrix.x = {values}, run = 'true', metrics.m.pattern = '(1)' }}")
    (chart,) = plots.across(load(project)[0].records, "m")
    assert chart.scale == scale and not chart.drawable


def test_a_missing_value_breaks_the_line():
    points = [Point(x, value, value or 0, value or 0) for x, value in enumerate([5, 6, None, 7, 8])]
    lines = [
        path.get("d")
        for path in ElementTree.fromstring(draw(chart_of(*points))).findall(".//{*}path")
        if "stroke-width: 1.2" in path.get("style", "")
    ]
    assert [re.findall("[ML]", line) for line in lines] == [["M", "L", "M", "L"]]


@pytest.mark.parametrize(
    "values", [[0, 0], [-5, 5], [-3, -3], [1e-300, 1e140], [1e-9, 1e9], [5e-324, 1e-323]]
)
@pytest.mark.parametrize("bounds", [OPEN, (-1e308, 1e308)])
def test_any_values_can_be_drawn(values, bounds):
    points = (Point(x, value, value, value) for x, value in enumerate(values))
    svg = draw(chart_of(*points, scale="time", bounds=bounds))
    assert "nan" not in svg and ElementTree.fromstring(svg).findall(".//{*}use")


def test_values_too_large_to_draw_stay_in_the_table(project):
    project.campaign("jobs.a = { matrix.x = [-1, 1], run = 'echo ${x}.7e308', metrics.m.pattern = '(.+)' }")
    project.sweep()
    assert [row[2] for row in report(project, page="job-a.html").rows("cells")] == ["-1.7e+308", "1.7e+308"]


def test_a_report_has_only_so_many_charts(tmp_path):
    gallery = Gallery(Site(tmp_path))
    chart = chart_of(Point(1, 1, 1, 1))
    assert [len(gallery.add([chart] * (MOST_CHARTS - 1), "a")) for _ in range(3)] == [MOST_CHARTS - 1, 1, 0]


def test_without_matplotlib_the_tables_remain(project):
    project.campaign(BENCH)
    project.write("broken")
    project.sweep()
    hidden = project.write("hidden/sitecustomize.py", "import sys; sys.modules['matplotlib'] = None")
    project.env["PYTHONPATH"] = str(hidden.parent)
    job = report(project, page="job-bench.html")
    assert "pip install matplotlib" in job.text("metrics") and job.root.find(".//img") is None
    assert job.rows("cells")[0][2] == "100 ops/s ±0%"


def test_the_users_own_matplotlib_settings_do_not_apply(project):
    project.campaign("jobs.a = { matrix.x = [1, 2], run = 'echo $x', metrics.m.pattern = '(.+)' }")
    project.write("matplotlibrc", "text.usetex: True\nsvg.fonttype: path")
    project.sweep()
    report(project)
    (chart,) = project.root.glob("site/charts/*.svg")
    assert ">m</text>" in chart.read_text(encoding="utf-8")


RIVALS = """
    [jobs.bench]
    matrix.config = ["A", "B"]
    matrix.pipeline = [1, 2, 4, 8, 16]
    matrix.size = [1, 2, 3, 4, 5, 6]
    run = 'case $config in A) echo $((95 * (9 + pipeline)));; B) echo $((143 * (9 + pipeline)));; esac'
    metrics.ops = { pattern = '(.+)', unit = "ops/s" }
"""


def test_rivals_share_a_chart_and_charts_that_are_alike_share_their_scale(project):
    project.campaign(RIVALS)
    project.sweep()
    job = report(project, page="job-bench.html")
    figures = job.part("metrics").findall(".//figure")
    assert [figure.find("img").get("src") for figure in figures] == [
        f"charts/bench-ops-by-size-pipeline-{each}.svg" for each in (1, 2, 4, 8, 16)
    ]
    assert {text_of(figure.find("p")) for figure in figures} == {"● config=A ■ config=B"}
    drawn = [ElementTree.parse(path) for path in project.root.glob("site/charts/*")]
    assert len({tuple(each.text for each in svg.findall(".//{*}text")) for svg in drawn}) == 1


def test_no_scale_flattens_a_change_and_its_mark_belongs_to_its_series(project, upstream):
    small, large = chart_of(Point(0, 1, 1, 1)), chart_of(Point(0, 50, 50, 50))
    assert on_one_scale([small, large]) == [small, large]
    project.campaign("""
        source.repo = "upstream"
        [jobs.bench]
        matrix.config = ["A", "B"]
        run = 'cat "$OUTLAST_CHECKOUT/$config"'
        metrics.ops = { pattern = '(.+)', unit = "ops/s" }
    """)
    for ops in ("1000", "700"):
        upstream.commit(A=ops, B="90000")
        project.sweep()
    assert "config=A (100% is 1000 ops/s)" in report(project, page="job-bench.html").text("metrics")
    svg = ElementTree.parse(project.root / "site/charts/bench-ops-by-commit.svg")
    assert {"70", "100", "% of its first value"} <= {each.text for each in svg.findall(".//{*}text")}
    # The filter hides a series by these ids.
    dotted = [
        each for each in svg.findall(".//{*}g") if any("dasharray" in one.get("style", "") for one in each)
    ]
    assert [each.get("id").partition("-")[0] for each in dotted] == ["series0"]


def test_a_job_chooses_its_x_axis_and_series(project):
    project.campaign(RIVALS + 'chart = { x = "config", series = "size" }')
    charts = list(plots.across(load(project)[0].records, "ops"))
    assert [(each.x_label, each.subtitle, len(each.series)) for each in charts][:2] == [
        ("config", f"pipeline={each}", 6) for each in (1, 2)
    ]
    project.edit('x = "config"', 'x = "confg"')
    assert "did you mean `config`" in project.expect(2, "status").out
