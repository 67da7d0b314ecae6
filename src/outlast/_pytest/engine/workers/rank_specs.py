"""What the ranks of one test are told as they start: their variables, their devices and their port."""

import _socket
import contextlib
import os
import random
from collections.abc import Sequence

from outlast._pytest.compat import xdist
from outlast._pytest.engine.model import Test
from outlast._pytest.engine.settings import Settings
from outlast._pytest.engine.workers.launcher import with_threads
from outlast._pytest.ipc.messages import Rank, Recycling, Role, WorkerSpec
from outlast._pytest.options import RANK_INPUT
from outlast._pytest.worker import spawned

# Below the ports that the kernel deals to connections, and below 29500, which suites like to name.
_PORTS = range(20_000, 29_000)
# Open MPI would refuse more ranks than cores, and bind every test's first rank to the same core.
_MPI_DEFAULTS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# Without this, mpi-pytest takes the ranks for the user's own.
_MPI_PYTEST_CHILD = {"_PYTEST_MPI_CHILD_PROCESS": "1"}


class Port:
    """A free TCP port that no other test gets until this is closed, in any run on this machine.

    What keeps it is the UDP port of the same number, which is in no test's way.
    """

    def __init__(self) -> None:
        for number in random.SystemRandom().sample(_PORTS, 100):
            self._lock = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
            with (
                contextlib.suppress(OSError),
                contextlib.closing(_socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)) as trial,
            ):
                self._lock.bind(("127.0.0.1", number))
                trial.bind(("", number))
                self.number = number
                return
            self._lock.close()
        raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop} is free")

    def close(self) -> None:
        self._lock.close()


def for_ranks(test: Test, specs: Sequence[WorkerSpec], settings: Settings, port: int) -> list[WorkerSpec]:
    """Turn the specs of ordinary workers into those of the test's ranks."""
    size = str(test.ranks)
    common = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    # Every rank sees all of the test's devices, as under torchrun, so that LOCAL_RANK picks its own.
    devices = settings.devices.for_ranks([spec.slot for spec in specs]) if settings.devices else {}
    config = test.item.config
    # Elsewhere, a test's id depends on the paths that pytest was given.
    is_found_by_path = test.item.path.is_relative_to(config.rootpath) and not config.option.pyargs
    ranks = []
    for number, spec in enumerate(specs):
        if test.ranks > spec.worker_input["workercount"]:
            spec = with_threads(spec, settings, test.ranks)
        if test.uses_mpi:
            command = [*settings.runner_prefix, *spawned.python("outlast._pytest.worker.mpi_rank")]
            spec = spec._replace(command=command, environment=spec.environment | _MPI_PYTEST_CHILD)
        variables = common | {"RANK": str(number), "LOCAL_RANK": str(number)}
        ranks.append(
            spec._replace(
                rank=Rank(number, test.ranks, test.uses_mpi, tuple(variables)),
                recycling=Recycling("failure"),
                environment=spec.environment | devices | variables,
                worker_input=spec.worker_input | {RANK_INPUT: number},
                only_files=(str(test.item.path),) if is_found_by_path else (),
                forks_for_each_test=False,
            )
        )
    return ranks


def for_launcher(test: Test, first: WorkerSpec, settings: Settings) -> WorkerSpec:
    """The spec with which the fork server starts `mpiexec`, given that of the first rank."""
    own = (xdist.WORKER, "RANK", "LOCAL_RANK")
    defaults = {name: value for name, value in _MPI_DEFAULTS.items() if name not in os.environ}
    inherited = {name: value for name, value in first.environment.items() if name not in own}
    return first._replace(
        role=Role.LAUNCHER,
        command=[*settings.mpiexec, "-n", str(test.ranks), *first.command],
        environment=spawned.common_hash_seed() | defaults | inherited,
        shows_output=getattr(test.item.config.option, "capture", "no") in ("no", "tee-sys"),
    )
