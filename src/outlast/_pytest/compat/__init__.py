"""Every use of another project's private parts: pytest's, its plugins' and CPython's. Runs in every process."""

import contextlib
import sys
from collections.abc import Iterator

import pytest


@contextlib.contextmanager
def without_assertion_rewriting(config: pytest.Config) -> Iterator[None]:
    """pytest would rewrite our modules as a plugin's: at every start, where it cannot cache the result."""
    hook: object = config.pluginmanager.rewrite_hook
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not hook])
        yield
