"""The markers of mpi-pytest and pytest-mpi. Both plugins install a package named `pytest_mpi`."""

import os
import sys

import pytest

from outlast._pytest.options import MPI_SIZES

_LEAST_RANKS = 2  # pytest-mpi's marker need not name a number


def ranks_for(item: pytest.Item, marker: pytest.Mark) -> int | None:
    """How many ranks a `parallel` or `mpi` marker asks for. None if the test is to run in an ordinary worker."""
    if any(os.environ.get(name, "1") != "1" for name in MPI_SIZES if not name.startswith("SLURM")):
        return None  # the user has started pytest itself under mpiexec
    if marker.name == "mpi":
        options = vars(item.config.option)
        is_wanted = options.get("with_mpi") or options.get("only_mpi")
        return max(marker.kwargs.get("min_size") or 0, _LEAST_RANKS) if is_wanted else None
    plugin = sys.modules.get("pytest_mpi.plugin")
    if not (plugin and item.config.pluginmanager.is_registered(plugin)):
        return None  # other plugins have a marker of that name too
    ranks: int = plugin._extract_nprocs_for_single_test(item)
    return ranks if ranks > 1 else None
