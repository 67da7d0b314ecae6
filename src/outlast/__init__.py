"""Runs long, heavy test suites and benchmark campaigns to the end.

The interfaces are `pytest --outlast`, the `outlast` command, and `outlast.load`.
Every module in this package is private.
"""

from outlast._api import Record, Results, load

__all__ = ["Record", "Results", "load"]
__version__ = "0.2.0"
