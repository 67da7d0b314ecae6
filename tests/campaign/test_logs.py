"""`max_log`: a log is cut, and its patterns find what they would have found."""

from pathlib import Path

import pytest

from campaign.support import HOLD, outcomes
from harness import wait_until
from outlast._campaign import logs
from outlast._campaign.parsers import output
from outlast._campaign.parsers.matches import MetricPattern
from outlast._campaign.parsers.numbers import parse_number
from seeds import seeded


def test_cutting_never_changes_the_verdict(tmp_path):
    log = tmp_path / "log"
    words = [b"ok", b"panic", b"ops=", b"1", b"7", b" ", b"\xff", "é".encode(), b"x" * 90, b"\x1b[1m"]
    for random in seeded(400):
        ends = random.choice([[b"\n"], [b"\r\n"], [b"\r", b"\n", b"\r\n"]])
        expect, reject = (
            [each for each in kind if random.random() < 0.5] for kind in (["^ok$", "7$"], ["^panic1"])
        )
        pick = random.choice([None, "first", "least", "median"])
        search = output.Search(expect, reject, {"ops": MetricPattern(r"ops=(\d+)", pick=pick)})
        kept = ([], [r"ops=(\d+)"]) if pick else ([r"ops=(\d+)"], [])
        log.write_bytes(whole := b"")
        for _ in range(random.randint(1, 3)):
            more = b"".join(random.choices(words + ends * 3, k=random.randint(0, 400)))
            log.write_bytes(log.read_bytes() + more)
            whole += more
            logs.cut(str(log), 1000, expect + reject, *kept)
        found, short = output.read(str(log), "", search), log.read_bytes()
        log.write_bytes(whole)
        assert found == output.read(str(log), "", search)
        assert short.endswith(whole[-500:]) and (pick or len(short) < 4000)


def test_an_endless_line_is_cut_too(tmp_path):
    (log := tmp_path / "log").write_bytes(b"first\n" + b"x" * 20_000_000 + b"end")
    logs.cut(str(log), 1000)
    short = log.read_bytes()
    assert short.startswith(b"first\n[outlast") and short.endswith(b"xend") and len(short) < 5_000_000


def test_a_log_stays_small_while_it_is_written_and_patterns_see_its_middle(project):
    project.campaign(
        f"""
        [jobs.a]
        max_log = "10kB"
        max_tries = 1
        matrix.word = ["ops=5", "panic"]
        run = 'seq 1000000; echo "$word"; seq 1000001 3000000; echo >> written; {HOLD}'
        reject = "panic"
        metrics.ops.pattern = 'ops=(.)'
    """,
        slots=2,
    )
    runner = project.start_outlast("run")
    project.await_lines("written", 2)
    paths = [Path(cell["attempts"][0]["log"]) for cell in project.cells().values()]
    wait_until(lambda: all(path.read_bytes().endswith(b"\n3000000\n") for path in paths))
    assert all(path.stat().st_size < 2_200_000 for path in paths)
    project.write("go")
    assert project.finish(runner).code == 1
    good, bad = project.cells().values()
    assert good["metrics"]["ops"]["samples"] == [5] and bad["reason"] == "a line matches 'panic': panic"
    lines = paths[0].read_text().splitlines()
    assert (lines[0], lines[-1]) == ("1", "3000000") and paths[0].stat().st_size < 10_300
    assert lines[lines.index(logs.CUT) :][:3] == [logs.CUT, "ops=5", logs.CUT]


def test_a_check_reads_the_whole_log(project):
    project.campaign(
        """jobs.a = { max_log = 1000, run = 'seq 900000', check = 'grep -x 450000 "$OUTLAST_LOG"' }"""
    )
    project.sweep()
    assert len(project.expect(0, "logs", "a").out) < 1200


@pytest.mark.parametrize(("lines", "attempts"), [(100, 1), (9000, 2)])
def test_a_new_pattern_runs_a_cell_again_if_its_log_was_cut(project, lines, attempts):
    project.campaign(f"[jobs.a]\nmax_log = 1000\nrun = 'seq {lines}'\nexpect = '1'")
    project.sweep()
    project.edit("expect = '1'", f"reject = '^{lines // 2}$'")
    project.sweep(75)
    assert outcomes(project.cells()["a"])[-1] == "failed"
    assert len(outcomes(project.cells()["a"])) == attempts


@pytest.mark.parametrize(
    "line",
    [
        "\x1b[1;31mERROR\x1b[0m: bad",
        "\x1b[2K\x1b[01m\x1b[KERROR\x1b[m\x1b[K: bad",
        "\x1b[38:5:9mERROR\x1b(B\x1b[m\x0f: bad",
        "\x1b]8;;http://example.invalid\x1b\\ERROR\x1b]8;;\a: bad",
        "/\bERROR: bad",
    ],
)
@pytest.mark.parametrize("end", ["", "\n"])
def test_patterns_see_what_a_terminal_shows(tmp_path, line, end):
    (log := tmp_path / "log").write_text(f"first\n{line}{end}")
    assert output.read(str(log), "", output.Search(expect=["^ERROR: bad$"])) == (None, {})


@pytest.mark.parametrize(
    ("text", "mark", "meaning"),
    [
        *((text, None, 1412.25) for text in ("1412.25", "1,412.25", "1 412.25", "1'412.25", "+.141225E4")),
        ("1,234,567", None, 1234567),
        ("1.412", None, 1.412),
        ("0.1250D-07", None, 1.25e-8),
        ("0.1250-107", None, 1.25e-108),
        ("\N{MINUS SIGN}5.", None, -5),
        ("1,412", ".", 1412),
        ("1,412", ",", 1.412),
        ("1.412,25", ",", 1412.25),
        ("1,412", None, "may be 1412 or 1.412"),
        *((text, None, "decimal comma") for text in ("0,125", "1,5", "1.412,25")),
        *((text, None, "not a finite") for text in ("", ".", "1e999", "nan", "1,2,3", "10-200", "1.2.3")),
        ("1,5", ".", "not a finite"),
    ],
)
def test_numbers_as_programs_print_them(text, mark, meaning):
    if isinstance(meaning, str):
        with pytest.raises(ValueError, match=meaning):
            parse_number(text, mark)
    else:
        assert parse_number(text, mark) == meaning
