"""From a pattern's matches to a metric's values."""

import math
import statistics

import pytest

from outlast._campaign.parsers.matches import Matches, MetricPattern, NoValue
from seeds import seeded

KEYED = r"(?P<node>\S+) t=(?P<value>\S+)"
FLOOR = {None: (45.0, math.inf)}


def values(text, pattern=r"t=(\S+)", **keys):
    matches = Matches("t", MetricPattern(pattern, **keys))
    for line in text.split(";"):
        matches.add([line])
    return dict(matches.values())


def test_each_pick_agrees_with_its_definition_for_each_key():
    picks = {"first": lambda it: it[0], "last": lambda it: it[-1], "least": min, "greatest": max}
    for random in seeded(100):
        rows = [(random.choice("abc"), random.randint(-9, 9)) for _ in range(random.randint(1, 12))]
        text = random.choice(" ;").join(f"{node} t={value}" for node, value in rows)
        for pick, choose in (picks | {"median": statistics.median}).items():
            wanted = {f"t:{node}": choose([it for own, it in rows if own == node]) for node, _ in rows}
            assert values(text, KEYED, by="node", pick=pick) == wanted
            assert values(text, KEYED, pick=pick) == {"t": choose([it for _, it in rows])}


@pytest.mark.parametrize("text", ["n1 t=9;n2 t=50", "n1 t=9 n2 t=50", "t=50;t=9;t=50", "t=nan;t=50"])
def test_a_later_match_does_not_hide_one_that_is_out_of_bounds(text):
    with pytest.raises(NoValue, match=r"matches \d times, and one is .*(t=9|nan).*`by` or `pick`"):
        values(text, bounds=FLOOR)
    assert values(text) == values(text, pick="last") == {"t": 50}


def test_a_heading_or_a_bad_last_match_is_no_doubt():
    assert values("t=MB/s;t=46;t=50", bounds=FLOOR) == {"t": 50}
    assert values("t=8;t=9", bounds=FLOOR) == {"t": 9}


def test_a_key_that_comes_twice_is_held_to_its_own_bounds():
    text = "a t=9;a t=50;b t=50"
    assert values(text, KEYED, by="node", bounds=FLOOR | {"a": (5, 60)}) == {"t:a": 50, "t:b": 50}
    with pytest.raises(NoValue, match="metric t:a matches 2 times"):
        values(text, KEYED, by="node", bounds=FLOOR)


@pytest.mark.parametrize("pick", ["least", "greatest", "median"])
@pytest.mark.parametrize("text", ["t=nan;t=1;t=2", "t=1;t=nan;t=2", "t=1;t=2;t=nan"])
def test_a_match_that_is_no_number_spoils_a_pick_among_all(pick, text):
    with pytest.raises(NoValue, match="is 'nan', not a finite number"):
        values(text, pick=pick)
