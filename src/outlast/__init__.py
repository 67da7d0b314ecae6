"""Runs long, heavy test suites and benchmark campaigns to the end.

The interfaces are `pytest --outlast` and the `outlast` command. Every module in this package is private.
"""

__version__ = "0.2.0"
