"""A suite once it has been collected."""

from collections.abc import Sequence
from typing import NamedTuple

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.compat.xdist_nodes import Nodes
from outlast._pytest.engine.collect.collection import Collection
from outlast._pytest.engine.settings import Settings


class CollectedSuite(NamedTuple):
    session: pytest.Session
    settings: Settings
    collection: Collection  # what was noted while it was imported
    adapters: Sequence[Adapter]  # for the plugins that it uses
    nodes: Nodes  # through which those plugins hear of workers
