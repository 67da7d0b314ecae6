"""Doing once, in a fork server, what each new worker would otherwise do for its first failure."""

import contextlib
import inspect
import os
import sys
import warnings

import pytest

from outlast._pytest.ipc import pickling
from outlast._system.unpatched import namespace_of


def index_modules() -> None:
    """Fill the table by which `inspect` finds a frame's module. For each miss it looks at every loaded module."""
    known: dict[str, str] = vars(inspect)["_filesbymodname"]
    for name in sys.modules.keys() - known.keys():
        with contextlib.suppress(KeyError, TypeError):
            contents = namespace_of(sys.modules[name])
            file = known[name] = contents["__file__"]
            inspect.modulesbyfile[os.path.abspath(file)] = contents["__name__"]  # noqa: PTH100


def describe_a_failure(config: pytest.Config) -> None:
    """Make a failure's report, since pytest imports that code late, and Python makes code quicker as it is used."""
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        for _ in range(10):
            call = pytest.CallInfo.from_call(_fail, "call")
            assert call.excinfo
            cause = call.excinfo.getrepr(funcargs=True, abspath=True)
            report = pytest.TestReport("", ("", 0, ""), {}, "failed", cause, "call")
            pickling.pack(report._to_json())
        config.get_terminal_writer()._highlight("a")


def _fail() -> None:
    raise AssertionError
