"""Having a later pytest read the command line as the run's first one did.

Until it knows an option, pytest takes its value for a test path if that exists, and looks there for rootdir and
conftest files. `--alluredir /tmp/results` would move them for each worker that starts once that folder is made.
"""

import os
from collections.abc import Container
from typing import Any

import pytest

from outlast._pytest.compat.early_settings import given_arguments
from outlast._system.unpatched import real


def find(config: pytest.Config) -> set[str]:
    """The words of the command line that name no file or folder."""
    words = [*config.getini("addopts"), *given_arguments(config)]
    return {word for word in words if not real.access(word, os.F_OK)}


def hide(parser: pytest.Parser, absent: Container[str]) -> None:
    """Keep those words from naming any, in the readings that come before all options are known."""
    parse = parser.parse_known_and_unknown_args

    def as_at_first(word: str) -> str:
        return f"{os.devnull}/{word}" if word in absent and real.access(word, os.F_OK) else word

    def parse_as_at_first(*arguments: Any, **keywords: Any) -> Any:
        known, unknown = parse(*arguments, **keywords)
        known.file_or_dir = list(map(as_at_first, known.file_or_dir or ()))
        return known, list(map(as_at_first, unknown))

    vars(parser)["parse_known_and_unknown_args"] = parse_as_at_first
