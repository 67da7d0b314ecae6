"""What is noted while the suite is imported."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from outlast._pytest.common.heap import RaisedThresholds
from outlast._pytest.common.open_files import OpenFiles
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.compat import absent_paths
from outlast._pytest.compat.closing import Afterwards, ClosingCode
from outlast._pytest.compat.early_checks import EarlyChecks
from outlast._pytest.compat.plugin_objects import GivenPlugins
from outlast._pytest.compat.rewriting import Rewritten
from outlast._pytest.engine.collect.imports import Imports
from outlast._pytest.fork_server.fork_safety import ForkSafety, TemporaryNames

if TYPE_CHECKING:
    from outlast._pytest.engine.affected.witness import Witness

_RANK_VARIABLES = frozenset(("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"))


class Collection:
    def __init__(
        self, config: pytest.Config, per_worker_variables: frozenset[str], witness: "Witness | None"
    ) -> None:
        self.witness = witness  # for --outlast-affected
        per_worker_variables |= _RANK_VARIABLES
        self.began = time.time()
        self.path = list(sys.path)
        self.absent_paths = absent_paths.find(config)
        self.items: list[pytest.Item] = []  # in the order found
        self.errors: dict[str, str] = {}  # by the node id of what could not be collected
        self.hung: list[Path] = []  # what has timed out, which no worker must collect again
        self.not_cached: dict[Path, Rewritten] = {}  # rewritten files whose bytecode pytest could not keep
        self.afterwards = Afterwards(config)
        self.closing_code = ClosingCode(config)
        self.randomness = Randomness()
        self.given_plugins = GivenPlugins(config)
        self.fork_safety = ForkSafety(per_worker_variables)
        self.open_files = OpenFiles()
        self.early_checks = EarlyChecks(config)
        self.temporary_names = TemporaryNames(config.rootpath)
        self.per_worker_variables = per_worker_variables
        self.imports = Imports(config)
        config.add_cleanup(self.stop_watching)
        self.gc_thresholds = RaisedThresholds()
        config.add_cleanup(self.gc_thresholds.restore)

    def look(self, place: str) -> None:
        """Blame `place` for whatever is new since the last look."""
        self.fork_safety.look(place)
        self.open_files.look(place)

    def disregard_rank_variables(self) -> None:
        """Forget who has read torchrun's variables, for a suite in which no fork will be given them."""
        self.per_worker_variables -= _RANK_VARIABLES
        for variable in _RANK_VARIABLES:
            self.fork_safety.readers.pop(variable, None)

    def stop_watching(self) -> None:
        for watcher in (self.early_checks, self.fork_safety, self.temporary_names, self.imports):
            watcher.stop_watching()
