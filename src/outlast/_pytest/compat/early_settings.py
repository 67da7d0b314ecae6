"""Settings by the first reading of the command line, which comes before any conftest file. They are not checked yet."""

import os
import shlex
from pathlib import Path
from typing import Any

import pytest

from outlast._pytest.compat import internals
from outlast._pytest.options import key_of


def early_setting(config: pytest.Config, name: str) -> Any:
    return vars(config.known_args_namespace).get(key_of(name)) or internals.ini_value(config, key_of(name))


def early_path(config: pytest.Config, name: str) -> Path | None:
    """A flag's path counts from the working directory, and an ini key's from rootdir."""
    is_a_flag = vars(config.known_args_namespace).get(key_of(name))
    base, text = config.invocation_params.dir if is_a_flag else config.rootpath, early_setting(config, name)
    return base / os.path.expanduser(text) if text else None  # noqa: PTH111


def given_arguments(config: pytest.Config) -> list[str]:
    """The words of `PYTEST_ADDOPTS` and the command line. Those of the configuration file are not among them."""
    return [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, config.invocation_params.args)]
