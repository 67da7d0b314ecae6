import csv
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from outlast._junit.writer import Case, Verdict, write_junit
from outlast._report.spreadsheet import write_csv
from report.support import check_junit, csv_rows, report, toml

TEXT = st.text(st.one_of(st.sampled_from("=+-@\t\r\n ,;\"'1e."), st.characters(exclude_categories=())))


def test_pandas_reads_numbers_as_numbers_and_gaps_as_gaps(project):
    project.campaign(
        """
        [jobs.bench]
        matrix.offset = [-1, 2]
        matrix.warm = [true]
        matrix.name = ["é, \\"x\\"\\ny"]
        repeats = 2
        run = 'echo "delta=${offset}e-7"; test $offset = -1'
        metrics.delta.pattern = 'delta=(\\S+)'
        """,
        slots=1,
    )
    project.sweep(75)
    report(project)
    import pandas  # slow to load, so only the test that uses it does

    table = pandas.read_csv(project.root / "out.csv", parse_dates=["started_utc"])
    assert list(table.columns) == [
        *("attempt", "cell", "job", "offset", "warm", "name", "stage", "repeat", "rung", "outcome", "reason"),
        *(
            "started_utc",
            "seconds",
            "commit",
            "companions",
            "sweep",
            "round",
            "bisect",
            "current",
            "partition",
        ),
        *("job_id", "delta"),
        *("cpu_time", "peak_memory", "host", "cpu_model", "governor", "kernel", "load"),
    ]
    kinds = {
        name: table[name].dtype.kind
        for name in ("offset", "warm", "delta", "seconds", "started_utc", "current")
    }
    assert "".join(kinds.values()) == "ibffMb", kinds
    table = table.sort_values("offset", ignore_index=True)  # the cells ran side by side
    assert list(table["offset"]) == [-1, -1, 2] and set(table["name"]) == {'é, "x"\ny'}
    assert list(table["delta"][:2]) == [-1e-7] * 2 and pandas.isna(table["delta"][2])
    assert list(table["outcome"]) == ["passed", "passed", "failed"]
    assert abs(pandas.Timestamp.now("UTC") - table["started_utc"][0].tz_localize("UTC")).seconds < 600


def test_no_field_starts_a_formula(project):
    formulas = ["=1+1", "+A1", "-O2", "@SUM(A1)", "\t=1", " =1", "-1+1"]
    project.campaign(
        f"""
        [jobs.a]
        matrix.text = {toml([*formulas, "-1.5"])}
        run = "echo 1"
        check = 'echo "=reason"; false'
        metrics."=name".pattern = "(1)"
        """,
        slots=1,
    )
    project.sweep(75)
    report(project)
    rows = csv_rows(project)
    assert [row["text"] for row in rows] == [*(f"'{each}" for each in formulas), "-1.5"]
    assert (rows[0]["reason"], rows[0]["'=name"]) == ("'=reason", "")


def test_axes_and_metrics_keep_their_names_when_outlast_has_such_a_column(project):
    project.campaign(
        """
        [jobs.a]
        matrix = { stage = ["early"], size = [3] }
        run = "echo 77"
        metrics = { seconds.pattern = "(77)", size.pattern = "(7)", "outlast.stage".pattern = "(7)" }
        """
    )
    project.sweep()
    report(project)
    (row,) = csv_rows(project)
    assert (row["stage"], row["size"], row["seconds"], row["metric.size"]) == ("early", "3", "77.0", "7.0")
    assert float(row["outlast.seconds"]) < 77 and row["outlast.outlast.stage"] == "run"


def test_csv_keeps_cells_that_left_the_file_but_not_another_campaigns(project):
    project.campaign("jobs.a = { matrix.n = [1, 2], run = 'echo 5', metrics.old.pattern = '(5)' }", slots=1)
    project.write("other.toml", "jobs.other.run = 'true'")
    project.sweep()
    project.sweep(0, "other.toml")
    project.campaign("jobs.a = { matrix.n = [1], run = 'true' }")
    assert report(project).tiles().keys() == {"a[n=1]"}
    assert [(row["n"], row["old"], row["current"]) for row in csv_rows(project)] == [
        ("1", "5.0", "false"),
        ("2", "5.0", "false"),
    ]


@given(st.lists(TEXT, min_size=2, max_size=4))
def test_any_text_is_one_field_and_no_formula(fields):
    with tempfile.TemporaryDirectory() as folder:
        write_csv(path := Path(folder, "out.csv"), ["header"], [fields])
        with path.open(newline="", encoding="utf-8-sig") as file:
            _, read = csv.reader(file)
    for before, after in zip(fields, read, strict=True):
        if after.lstrip().startswith(tuple("=+-@")):
            float(after)
        assert after in (before, f"'{before}") or not before.isprintable()


@given(TEXT)
def test_any_text_makes_sound_junit(text):
    name = f"a{text}z"
    with tempfile.TemporaryDirectory() as folder:
        case = Case(name, name, 1, [Verdict("failure", name, text)])
        write_junit(path := Path(folder, "out.xml"), name, [(name, [case])])
        check_junit(path)
        assert ElementTree.parse(path).find(".//testcase").get("name") == name or not name.isprintable()


def test_many_failures_with_long_logs_stay_within_what_gitlab_reads(tmp_path):
    cases = [
        Case("a", str(number), 0, [Verdict("failure", "exit status 1", "&" * 4800)]) for number in range(5000)
    ]
    write_junit(path := tmp_path / "out.xml", "a", [("a", cases)])
    check_junit(path)
    assert path.stat().st_size < 30e6
