import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast._system.quantities import format_duration, parse_amount, parse_duration, parse_size

SIZES = {"512MB": 512e6, "512mb": 512e6, "4GiB": 2**32, "4gib": 2**32, "4g": 2**32, "4Gi": 2**32}
SIZES |= {"1.5 kB": 1500, "100": 100, " 7b ": 7, "0": 0, "4.1GB": 4_100_000_000}
DURATIONS = {"90": 90, "1.5": 1.5, "1.5s": 1.5, "5m": 300, "1h30m": 5400, "1d": 86400, "0": 0}
DURATIONS |= {"500ms": 0.5, "5M": 300, "1h 30m": 5400, "2 min": 120, "1 week 2 days": 9 * 86400}


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(("text", "seconds"), DURATIONS.items())
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration, parse_amount])
@pytest.mark.parametrize(
    "text", ["", "soon", "-1", "-5s", "nan", "inf", "4 gorillas", "1,5s", "1:30", "1.2.3s", "1h30", "4ib"]
)
def test_nonsense_is_refused(parse, text):
    with pytest.raises(ValueError, match="such as"):
        parse(text)


@given(st.text() | st.text("0123456789.-+ dhmskgib", max_size=8))
def test_any_text_gives_a_quantity_or_a_value_error(text):
    for parse in (parse_size, parse_duration, parse_amount):
        with contextlib.suppress(ValueError):
            assert parse(text) >= 0


@given(st.floats(0, 1e8))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.01)
