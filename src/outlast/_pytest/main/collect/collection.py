"""What is noted while the suite is imported."""

import sys
import time

import pytest

from outlast._pytest.common.heap import RaisedThresholds
from outlast._pytest.common.randomness import Randomness
from outlast._pytest.main.collect.fork_safety import ForkSafety


class Collection:
    def __init__(self, config: pytest.Config, per_worker_variables: set[str]) -> None:
        self.began = time.time()
        self.path = list(sys.path)
        self.items: list[pytest.Item] = []  # in the order found
        self.randomness = Randomness()
        self.fork_safety = ForkSafety(per_worker_variables)
        config.add_cleanup(self.fork_safety.stop_watching)
        self.gc_thresholds = RaisedThresholds()
        config.add_cleanup(self.gc_thresholds.restore)
