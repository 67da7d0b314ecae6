"""What a worker does differently when it is one rank of a test."""

import sys
from collections.abc import Generator

import pytest

from outlast._pytest.ipc.channel import WorkerEnd
from outlast._pytest.ipc.messages import UNEXPECTED_PASS, Rank
from outlast._pytest.ipc.scratch import STOPPED, waiting
from outlast._pytest.worker.forwarder import Forwarder
from outlast._system.unpatched import real


class RankPlugin:
    def __init__(self, rank: Rank, forwarder: Forwarder, channel: WorkerEnd) -> None:
        self._rank, self._forwarder, self._channel = rank, forwarder, channel

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        yield
        if report.when == "teardown" or hasattr(report, "context"):  # which a subtest's report has
            return
        self._forwarder.flush()
        if not report.passed and not str(report.longrepr).startswith(UNEXPECTED_PASS):
            # The teardown would close this rank's connections, and the others would then fail for that.
            with waiting(self._channel.row):
                self._channel.wake()
                while not self._channel.row[STOPPED]:
                    real.sleep(0.005)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        self._check_world()
        try:
            return (yield)
        finally:
            self._check_world()  # the test may be the first to import mpi4py

    def _check_world(self) -> None:
        """Under another MPI's launcher each rank is a world of its own, in which most tests would pass."""
        mpi = sys.modules.get("mpi4py.MPI")
        if self._rank.uses_mpi and mpi and mpi.Is_initialized() and not mpi.Is_finalized():  # noqa: SIM102
            if (size := mpi.COMM_WORLD.Get_size()) != self._rank.size:
                pytest.fail(
                    f"COMM_WORLD has a size of {size}, not {self._rank.size}. Give --outlast-mpiexec a launcher "
                    f"for the MPI that mpi4py uses, which is {mpi.get_vendor()[0]}",
                    pytrace=False,
                )
