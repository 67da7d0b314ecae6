"""Starting what failed last time and what runs longest first, where nobody has chosen an order."""

from collections.abc import Sequence
from itertools import groupby

import pytest

from outlast._pytest.engine.model import Test

Block = list[Test]

_ORDERING_MARKERS = ("order", "run", "dependency", "depends")


def is_chosen(config: pytest.Config, collected: Sequence[pytest.Item], final: Sequence[pytest.Item]) -> bool:
    """Whether the user or a plugin has asked for the order of `final`, even if it is the one collected."""
    options = vars(config.option)
    if any(options.get(flag) for flag in ("failedfirst", "newfirst", "randomly_reorganize")):
        return True
    paths = options.get("file_or_dir") or []
    if len(paths) > 1 and (paths != sorted(paths) or any("::" in path for path in paths)):
        return True
    kept = set(final)
    if [item for item in collected if item in kept] != list(final):
        return True
    return any(marker.name in _ORDERING_MARKERS for item in final for marker in item.iter_markers())


def urgent_first(blocks: list[Block], jobs: int) -> list[Block]:
    """Reorders each level of the collection tree, so that folders, modules and classes stay in one piece."""
    total = sum(test.seconds for block in blocks for test in block)
    # Moving a test that is too short to delay the end of the run would only cool caches.
    slow = max(0.25, total / (20 * jobs))

    def urgency(block: Block) -> tuple[bool, float]:
        seconds = sum(test.seconds for test in block)
        return any(test.failed_last_time for test in block), seconds if seconds >= slow else 0

    urgencies = {id(block): urgency(block) for block in blocks}

    def arrange(level: list[Block], depth: int) -> list[Block]:
        if len(level) == 1 or not any(any(urgencies[id(block)]) for block in level):
            return level
        branches = [list(each) for _, each in groupby(level, lambda block: block[0].item.listchain()[depth])]
        branches.sort(key=lambda branch: max(urgencies[id(block)] for block in branch), reverse=True)
        arranged = []
        for branch in branches:
            is_one_item = branch[0][0].item is branch[-1][0].item  # which may have been collected twice
            arranged += branch if is_one_item else arrange(branch, depth + 1)
        return arranged

    return arrange(blocks, 1)
