"""The ledger of `--outlast-affected` stays bounded, and keeps what its records need."""

import contextlib

import pytest

from outlast._ledger import results
from outlast._ledger.results import Learned, Results


@pytest.fixture
def ledger(tmp_path):
    ledger = Results(tmp_path)
    with contextlib.closing(ledger.connection):
        yield ledger


def learned(run, files, kept=(), size=1):
    texts = {f"text {run}": ("lib.py", b"x")}
    records = [(file, b"x" * size) for file in files]
    return Learned(f"start {run}", b"", list(kept), records, texts, list(texts), {}, [f"output {run}"])


def test_a_file_keeps_the_records_of_its_last_runs_and_those_that_are_reused(ledger):
    ledger.add(learned(0, ["steady", "edited"]), 0.5)
    steady = next(record.id for record in ledger.load().records if record.file == "steady")
    for run in range(1, 20):
        ledger.add(learned(run, ["edited", "edited"], [steady]), run)
    stored = ledger.load()
    assert [record.start_up for record in stored.records if record.file == "steady"] == ["start 19"]
    assert len(stored.records) == 1 + 2 * results.MOST_RUNS
    assert len(stored.start_ups) == len(stored.texts) == results.MOST_RUNS


def test_small_runs_do_not_push_out_that_of_the_whole_suite(ledger):
    ledger.add(learned(0, map(str, range(100))), 0.5)
    for run in range(1, 50):
        ledger.add(learned(run, [str(run)]), run)
    stored = ledger.load()
    assert "start 0" in stored.start_ups and "text 0" in stored.texts
    assert len(stored.start_ups) <= 2 * results.MOST_START_UPS


def test_the_oldest_go_by_age_and_by_size(ledger, monkeypatch):
    monkeypatch.setattr(results, "MOST_BYTES", 250)
    for run in range(1, 4):
        ledger.add(learned(run, [f"\udc80{run}"], size=100), run)
    assert [record.file for record in ledger.load().records] == ["\udc803", "\udc802"]
    ledger.add(learned(4, ["late"], size=1000), results.FORGET_AFTER * 2)
    assert [record.file for record in ledger.load().records] == ["late"]
