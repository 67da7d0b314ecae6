"""Starting to observe, before any conftest file is imported, when only the command line and the ini file are known."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from outlast._pytest.compat import importing_outlast
from outlast._pytest.compat.early_settings import early_setting
from outlast._pytest.inputs.project import Project

if TYPE_CHECKING:
    from outlast._pytest.inputs.observer import Observer

OBSERVER = pytest.StashKey["Observer"]()


def records(config: pytest.Config) -> bool:
    """Whether this run is to record what its tests depend on."""
    return any(early_setting(config, name) for name in ("affected", "why", "watch"))


def project_of(config: pytest.Config) -> Project:
    options, here = vars(config.known_args_namespace), config.invocation_params.dir
    given = [(here, options.get(name)) for name in ("basetemp", "outlast_state")]
    given.append((config.rootpath, config.getini("outlast_state")))
    if config.pluginmanager.has_plugin("cacheprovider"):
        given.append((config.rootpath, config.getini("cache_dir")))
    folders = [Path(os.path.normpath(base / os.path.expanduser(text))) for base, text in given if text]  # noqa: PTH111
    own = [folder for folder in folders if not config.rootpath.is_relative_to(folder)]
    return Project(config.rootpath, config.getini("outlast_ignore_paths"), own)


def observe(config: pytest.Config, project: Project) -> "Observer":
    """Raises `CannotTrace`."""
    with importing_outlast(config):
        from outlast._pytest.inputs.observer import Observer

    observer = config.stash[OBSERVER] = Observer(project, config.getini("outlast_ignore_connections"))
    config.add_cleanup(observer.close)
    return observer
