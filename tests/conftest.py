import math
from collections import defaultdict
from random import Random

import pytest
from hypothesis import settings

from harness import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.close()


def pytest_addoption(parser):
    parser.addoption(
        "--third",
        metavar="HEX",
        help="of each parametrised test that starts processes, run a third of the cases, chosen by this commit",
    )


def pytest_collection_modifyitems(config, items):
    for item in items:
        if not {"project", "suite", "sandbox", "chromium"}.isdisjoint(item.fixturenames):
            item.add_marker("processes")
    if commit := config.getoption("third"):
        left_out = other_thirds(items, int(commit, 16))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def other_thirds(items, seed):
    """The cases to leave out. Each function keeps at least one, and other seeds keep the others."""
    functions = defaultdict(list)
    for item in items:
        if item.get_closest_marker("processes"):
            functions[item.nodeid.partition("[")[0]].append(item)
    left_out = set()
    for name, cases in functions.items():
        left_out.update(Random(f"{seed} {name}").sample(cases, len(cases) - math.ceil(len(cases) / 3)))
    return left_out
