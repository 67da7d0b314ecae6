"""What counts as a change of a function, of a file's outline, and of what a test module does to others."""

import pytest

from outlast._pytest.inputs.sources import Source

BEFORE = """
class A:
    @property
    def x(self): return 1
    @x.setter
    def x(self, value): pass
def outer(a=1):
    "doc"
    def inner(): return 2
    return lambda: 3
"""


@pytest.mark.parametrize(
    ("old", "new", "is_outline", "functions"),
    [
        ("return 1", "return (\n1)  # why", False, []),
        ("return 1", "return 1.0", False, [("A.x", 1)]),
        ("pass", "print()", False, [("A.x", 2)]),
        ("return 2", "return 0", False, [("outer.inner", 1)]),
        ("lambda: 3", "lambda: 0", False, [("outer", 1)]),
        ("inner()", "inner(b=0)", False, [("outer", 1)]),
        ("return 2", "yield 2", False, [("outer", 1), ("outer.inner", 1)]),
        ("return 1", "yield 1", True, [("A.x", 1)]),
        ('"doc"', '"other"', True, [("outer", 1)]),
        ("a=1", "a=2", True, []),
        ("def outer", "async def outer", True, []),
        ("@property", "@staticmethod", True, []),
    ],
)
def test_an_edit_changes_the_outline_or_the_innermost_function(old, new, is_outline, functions):
    before, after = Source(BEFORE.encode()), Source(BEFORE.replace(old, new).encode())
    assert (before.outline != after.outline) == is_outline
    assert [each for each in before.at_line.values() if before.body(each) != after.body(each)] == functions


def test_a_file_is_read_as_python_reads_it():
    text = "def f(): return 'é'\n"
    saved = [
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode(),
        b"# coding: latin-1\n" + text.encode("latin-1"),
    ]
    clean = Source(text.encode())
    (function,) = clean.at_line.values()
    assert [Source(each).body(function) for each in saved] == [clean.body(function)] * 3
    with pytest.raises(SyntaxError):
        Source(b"def never_called(): await 1")


@pytest.mark.parametrize(
    ("added", "acts"),
    [
        ("import json\nfrom lib import f", False),
        ("np = pytest.importorskip('numpy')", False),
        ("@pytest.mark.parametrize('n', range(3))\ndef test_it(n): lib.N = n", False),
        ("class TestIt(Base):\n    CASES = [1]\n    @pytest.fixture\n    def f(self): pass", False),
        ("lib.N = 1", True),
        ("os.environ['A'] = '1'", True),
        ("lib.REGISTER += [1]", True),
        ("del lib.f", True),
        ("lib.configure()", True),
        ("pytest.MonkeyPatch().setattr(lib, 'N', 1)", True),
        ("@lib.register\ndef handler(): pass", True),
        ("class Model(lib.Base): pass", True),
        ("class TestIt:\n    lib.configure()", True),
        ("def test_it(a=lib.make()): pass", True),
    ],
)
def test_whether_a_test_module_can_act_on_others(added, acts):
    assert bool(Source(added.encode()).effects([])) == acts


def test_a_value_acts_through_the_statements_and_functions_that_use_it():
    def effects(a=1, b=1, c=1):
        source = Source(
            f"A = {a}\nVIA = [A]\nB = {b}\nC = {c}\ndef f(): lib.M = B\nlib.N = VIA\nf()".encode()
        )
        return source.effects(source.at_line.values())

    assert effects(a=2) != effects() != effects(b=2)
    assert effects(c=2) == effects()
