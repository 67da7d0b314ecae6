"""`outlast.load().records()`."""

import pickle

import pytest

import outlast


def test_rows_are_typed_read_only_and_taken_by_data_frames(project):
    import pandas
    import polars

    project.campaign(
        """
        [jobs.first]
        run = "true"
        repeats = 101
        warmup = 1
        [jobs.a]
        matrix = { n = [1, 2], python = [3.1, 3.10], outcome = [true] }
        run = 'echo "$n"'
        metrics = { ops = { pattern = '(.+)', reference = 1, upper = 0 }, wall_time = {} }
        """,
        slots=1,
    )
    project.sweep(75)
    project.sweep(75)
    records = outlast.load(project.root / "outlast.toml").records()
    assert len(records) == 107 and len({tuple(row) for row in records}) == 1
    last = records[-1]
    shown = {
        "n": 2,
        "python": "3.10",
        "outcome": True,
        "outlast.outcome": "failed",
        "ops": 2.0,
        "commit": None,
    }
    assert last | shown == last and last["wall_time"] > 0 and pickle.loads(pickle.dumps(last)) == last
    assert sum(row["latest"] for row in records) == 105
    with pytest.raises(TypeError, match="read-only"):
        last["n"] = 3
    assert pandas.DataFrame(records).groupby("n")["ops"].median().to_dict() == {1: 1, 2: 2}
    schema = polars.DataFrame(records).schema
    assert (schema["n"], schema["ops"], schema["reason"]) == (polars.Int64, polars.Float64, polars.String)


def test_nothing_is_written_and_mistakes_are_value_errors(project):
    file = project.write("outlast.toml", "jobs.a.run = 'true'")
    assert outlast.load(file).records() == [] and not (project.root / ".outlast").exists()
    for arguments in ([project.root / "none.toml"], [file, project.root / "nowhere"]):
        with pytest.raises(ValueError, match=r"no such file|no campaign's ledger"):
            outlast.load(*arguments)


def test_no_command_loads_a_heavy_library(project):
    project.campaign("[jobs.a]\nmatrix.n = [1, 2]\nrun = 'true'\nmetrics.wall_time = {}")
    for command in ("soak --rounds 1", "compare --axis n --base 1"):
        out = project.run("python", "-X", "importtime", "-m", "outlast", *command.split()).out
        assert "outlast._analysis.intervals" in out and "numpy" not in out
