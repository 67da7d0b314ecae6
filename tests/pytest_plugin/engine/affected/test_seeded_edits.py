"""Seeded edits of a small library: `--outlast-affected` gives the outcomes of a full run after each."""

from benchmarks import edits
from pytest_plugin.support import TWO

FILES = {
    "shapes.py": """
        import functools, pathlib
        SIDES = 4
        def doubled(function): return lambda *given: 2 * function(*given)
        def perimeter(side, sides=4): return side * sides
        @doubled
        def diameter(radius): return radius
        @functools.cache
        def unit(): return int(pathlib.Path(__file__).with_name("unit.txt").read_text())
        def scaled(length):
            if length < 0: return 0
            return length * unit()
    """,
    "unit.txt": "3",
    "conftest.py": """
        import pytest, shapes
        @pytest.fixture(scope="session")
        def square(): return shapes.perimeter(2)
    """,
    "test_square.py": "import shapes\ndef test_square(square): assert square == 2 * shapes.SIDES",
    "test_circle.py": "import shapes\ndef test_circle(square): assert shapes.diameter(4) == square",
    "test_scale.py": "import shapes\ndef test_scale(): assert shapes.scaled(2) == 6",
    "test_unit.py": "import shapes\ndef test_unit(): assert shapes.unit() == 3",
}


def test_no_failing_test_is_missed(suite):
    files = [suite.write(name, text) for name, text in FILES.items()]
    assert suite.pytest("--outlast-affected", TWO).code == 0
    failures, reused = 0, 0
    for edit in edits.draw(files[:3], 7, seed=0):
        with edit.made():
            code, outcomes = suite.pytest("--outlast-affected", TWO).code, suite.results()
            reused += suite.read("out.xml").count('"outlast.reused" value="true"')
            assert (suite.pytest("-p", "no:cacheprovider").code, suite.results()) == (code, outcomes), edit
        failures += code
    assert failures >= 3 and reused
