"""Metrics from JSON files."""

import json

import pytest

from outlast._campaign.parsers import result_files
from seeds import any_bytes, seeded


def google(*entries):
    rows = [
        {"name": name, "run_name": name, "run_type": "iteration", "time_unit": "ms", **rest}
        for name, rest in entries
    ]
    return {"context": {}, "benchmarks": rows}


def aggregate(kind, **rest):
    return {"run_type": "aggregate", "aggregate_name": kind, **rest}


def read(folder, document, key=None, benchmark=None):
    content = document if isinstance(document, bytes) else json.dumps(document).encode()
    (folder / "r.json").write_bytes(content)
    return result_files.read(str(folder), {"m": ("r.json", key, benchmark)})


@pytest.mark.parametrize(
    ("document", "key", "value"),
    [
        ({"a": {"b": 5}}, "a.b", 5),
        ({"latency": {"p99.9": 1.5, "p99": 1}}, "latency.p99.9", 1.5),
        ([{"ops": 1}, {"ops": 2}], "1.ops", 2),
        ('{"a": 3}\r\n'.encode("utf-8-sig"), "a", 3),
    ],
)
def test_a_key_is_a_path(tmp_path, document, key, value):
    assert read(tmp_path, document, key) == {"m": value}


def test_google_benchmarks_repetitions_make_one_sample_in_seconds(tmp_path):
    document = google(
        *[("copy/8", {"real_time": time}) for time in (1, 2, 9)],
        ("copy/8", aggregate("mean", real_time=4)),
        ("copy", aggregate("BigO")),
        ("only", aggregate("median", real_time=500, time_unit="us")),
    )
    assert read(tmp_path, document) == {"m:copy/8": 0.002, "m:only": 0.0005}
    assert read(tmp_path, document, benchmark="only") == {"m": 0.0005}


@pytest.mark.parametrize(
    ("document", "key", "said"),
    [
        ({"a": 1}, "b", "has no `b`; there are: a"),
        ({"a": "5"}, "a", "not a finite number"),
        ({"a": True}, "a", "not a finite number"),
        (b'{"a": NaN}', "a", "not a finite number"),
        (b'{"a": 1', "a", "is not JSON"),
        (b"[" * 100_000, "a", "is not JSON"),
        ({"a": 1}, None, "needs a `key`"),
        (7, None, "needs a `key`"),
        (google(), None, "has no benchmark"),
        (
            google(("a", {"real_time": 0, "error_occurred": True, "error_message": "no GPU"})),
            None,
            "a failed: no GPU",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_gives_no_number_is_named(tmp_path, document, key, said):
    with pytest.raises(result_files.Unusable, match=said):
        read(tmp_path, document, key)


def test_a_damaged_file_gives_numbers_or_a_reason(tmp_path):
    whole = json.dumps(google(("a", {"real_time": 1}), ("b", aggregate("median", real_time=2)))).encode()
    for dice in seeded(300):
        start = dice.randrange(len(whole))
        try:
            values = read(tmp_path, whole[:start] + any_bytes(dice, 2) + whole[start + dice.randrange(9) :])
        except result_files.Unusable as error:
            assert "metric m" in str(error)
        else:
            assert values and all(isinstance(each, float) for each in values.values())


def test_a_benchmarks_name_does_not_depend_on_the_others(tmp_path):
    assert read(tmp_path, google(("copy", {"real_time": 1}))) == {"m:copy": 0.001}
    tests = [
        {"name": name, "fullname": f"{file}::{name}", "stats": {"median": 1}}
        for file, name in (("a", "own"), ("a", "twin"), ("b", "twin"))
    ]
    assert list(read(tmp_path, {"machine_info": {}, "benchmarks": tests[:1]})) == ["m:own"]
    assert list(read(tmp_path, {"machine_info": {}, "benchmarks": tests})) == [
        "m:own",
        "m:a::twin",
        "m:b::twin",
    ]


@pytest.mark.parametrize("entry", [{"repetition_index": 0}, aggregate("median")])
def test_two_benchmarks_of_one_name_are_not_pooled(tmp_path, entry):
    with pytest.raises(result_files.Unusable, match="two benchmarks named copy"):
        read(tmp_path, google(*[("copy", {"real_time": time, **entry}) for time in (1, 9)]))


def jmh(name, mode, score, unit, **params):
    metric = {"score": score, "scoreUnit": unit}
    return {"benchmark": name, "mode": mode, "primaryMetric": metric} | ({"params": params} if params else {})


@pytest.mark.parametrize(
    ("mode", "score", "unit"),
    [("avgt", 2, "ms/op"), ("avgt", 2000, "us/op"), ("thrpt", 0.5, "ops/ms"), ("thrpt", 30000, "ops/min")],
)
def test_jmh_gives_the_same_value_in_any_mode_and_unit(tmp_path, mode, score, unit):
    document = [jmh("a.B.sort", mode, score, unit, size="10", kind="x")]
    assert read(tmp_path, document) == {"m:a.B.sort[kind=x,size=10]": pytest.approx(0.002)}


def test_jmh_in_several_modes_or_without_a_score(tmp_path):
    document = [jmh("f", "avgt", 1, "s/op"), jmh("f", "thrpt", 2, "ops/s")]
    assert read(tmp_path, document) == {"m:f/avgt": 1, "m:f/thrpt": 0.5}
    for document in ([jmh("f", "avgt", "NaN", "s/op")], [jmh("f", "thrpt", 0, "ops/s")], []):
        with pytest.raises(result_files.Unusable, match=r"not a finite number|has no benchmark"):
            read(tmp_path, document)


def test_criterions_folder_and_its_messages(tmp_path):
    for folder, name, slope in (("sort/10/new", "sort/10", {"point_estimate": 40}), ("a_b/new", "a?b", None)):
        for kind in (folder, folder.replace("new", "base")):
            (own := tmp_path / "criterion" / kind).mkdir(parents=True)
            (own / "benchmark.json").write_text(json.dumps({"full_id": name}))
            mean = {"point_estimate": 50 if kind == folder else 1}
            (own / "estimates.json").write_text(json.dumps({"slope": slope, "mean": mean}))
    wanted = pytest.approx({"m:sort/10": 40e-9, "m:a?b": 50e-9})
    assert result_files.read(str(tmp_path), {"m": ("criterion", None, None)}) == wanted
    messages = [
        {"reason": "benchmark-complete", "id": "sort/10", "typical": {"estimate": 40, "unit": "ns"}},
        {"reason": "group-complete", "group_name": "sort"},
        {"reason": "benchmark-complete", "id": "a?b", "typical": {"estimate": 0.05, "unit": "us"}},
    ]
    assert read(tmp_path, "\n".join(map(json.dumps, messages)).encode()) == wanted
    assert read(tmp_path, messages[0]) == pytest.approx({"m:sort/10": 40e-9})


GO = """\
goos: linux
pkg: example.com/m/a
BenchmarkJoin/size-8-2 \t 1000\t 40.00 ns/op\t 177.99 MB/s\t 8 B/op\t 1 allocs/op
BenchmarkJoin/size-8-2 \t 1000\t 60.00 ns/op\t 148.04 MB/s\t 8 B/op\t 1 allocs/op
hello
BenchmarkLoud-2 \thello
    1000\t 70 ns/op
PASS
pkg: example.com/m/b
BenchmarkLoud-2 \t 1000\t 11692 ns/op
--- BENCH: BenchmarkLoud-2
    b_test.go:3: note
PASS
"""


@pytest.mark.parametrize("text", [GO, GO.replace("-2 ", "-64 "), "\ufeff" + GO.replace("\n", "\r\n")])
def test_gos_lines_on_any_machine(tmp_path, text):
    wanted = {"m:Join/size-8": 50e-9, "m:example.com/m/a.Loud": 70e-9, "m:example.com/m/b.Loud": 11692e-9}
    assert read(tmp_path, text.encode()) == pytest.approx(wanted)


def test_go_with_several_cpu_counts_or_a_failure(tmp_path):
    assert list(read(tmp_path, b"BenchmarkA \t1\t 4 ns/op\nBenchmarkA-2 \t1\t 8 ns/op\n")) == ["m:A", "m:A-2"]
    with pytest.raises(result_files.Unusable, match="--- FAIL: BenchmarkLoud"):
        read(tmp_path, f"{GO}--- FAIL: BenchmarkLoud\n    b_test.go:3: boom\n".encode())
