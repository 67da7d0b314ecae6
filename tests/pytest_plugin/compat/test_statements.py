"""A traceback shows the same lines whether or not the statements' starts come from the workers' shared lists."""

import argparse
import dataclasses
import inspect

import pytest
from _pytest._code import code, source

from outlast._pytest.compat import statements

AWKWARD = '''

# A comment before the first statement.
@decorator(
    1)
@other
class A:
    """A docstring
    of two lines."""
    async def f(self): x = 1; y = lambda: (
        2 if x else 3)
match x:
    case [1,
          2]:
        pass
    # between cases
    case _: pass
try:
    a = """
# not a comment
"""
except* ValueError:
    pass

else:

    pass
finally:
    # last
    b = [
        1,
    ]
if a: pass
elif b:
    for i in a:
        pass
    else: pass
else:
    with a, \\
         b: pass
'''


@pytest.mark.parametrize("text", [AWKWARD * 2, *map(inspect.getsource, (argparse, dataclasses))], ids=len)
@pytest.mark.parametrize("worker", ["the first", "a later one"])
def test_each_line_has_the_range_that_pytest_finds(text, worker, tmp_path, monkeypatch):
    lines, own = source.Source(text.splitlines()), statements._find_range
    for module in (source, code):
        monkeypatch.setattr(module, "getstatementrange_ast", own)
    statements.share_between_workers(tmp_path)
    if worker == "a later one":
        source.getstatementrange_ast(9, lines)
        statements.share_between_workers(tmp_path)
    tree = own(9, lines)[0]
    for number in range(0, len(lines), len(lines) // 100 + 1):
        assert source.getstatementrange_ast(number, lines)[1:] == own(number, lines, astnode=tree)[1:], number
    assert len(list(tmp_path.iterdir())) == 1
