"""What the parts of one run share, in the main process or in an agent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.compat.xdist_nodes import Nodes
from outlast._pytest.main.collect.collection import Collection
from outlast._pytest.main.events import Events
from outlast._pytest.main.interrupts import Interrupts
from outlast._pytest.main.schedule.executor import Stop
from outlast._pytest.main.settings import Settings


class Context(NamedTuple):
    session: pytest.Session
    settings: Settings
    collection: Collection
    adapters: Sequence[Adapter]
    nodes: Nodes
    events: Events
    interrupts: Interrupts
    must_stop: Callable[[], Stop]
