"""Runs long, heavy test suites and benchmark campaigns to the end.

The interfaces are `pytest --outlast`, the `outlast` command, and `outlast.load`.
Every module in this package is private, except that those of `starters` can be run.

PYTEST_DONT_REWRITE: workers import this before pytest starts, which would warn of that, and fail under `-W error`.
"""

from outlast._api import Record, Results, load

__all__ = ["Record", "Results", "load"]
__version__ = "0.2.0"
