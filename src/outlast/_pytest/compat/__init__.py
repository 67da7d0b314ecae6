"""Every use of another project's private parts: pytest's, its plugins' and CPython's. Runs in every process."""

import contextlib
import sys
from collections.abc import Iterator

import pytest


@contextlib.contextmanager
def importing_outlast(config: pytest.Config) -> Iterator[None]:
    from outlast._pytest.compat.versions import refusal

    try:
        # pytest would rewrite our modules as a plugin's: at every start, where it cannot cache the result.
        hook: object = config.pluginmanager.rewrite_hook
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not hook])
            yield
    except (ImportError, AttributeError) as error:
        if "_pytest." not in str(error).replace("outlast._pytest", "") and "'_pytest'" not in str(error):
            raise
        raise refusal(error) from None
