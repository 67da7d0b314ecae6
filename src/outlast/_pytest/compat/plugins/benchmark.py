"""pytest-benchmark: its tests run alone, and their statistics come back for its table."""

import pstats
from types import SimpleNamespace
from typing import Any

import pytest

from outlast._pytest.compat.plugins import Adapter


class Benchmark(Adapter):
    name = "benchmark"

    def applies(self) -> bool:
        session = getattr(self.config, "_benchmarksession", None)
        return session is not None and not (session.disabled or session.skip)

    def wants_the_machine(self, item: pytest.Item) -> bool:
        return "benchmark" in getattr(item, "fixturenames", ())

    def receive_test(self, data: Any) -> None:
        from pytest_benchmark.stats import Metadata

        for described, has_error, profile in data:
            fields = {
                name: described[name]
                for name in ("name", "fullname", "group", "param", "params", "extra_info")
            }
            fixture = SimpleNamespace(**fields, has_error=has_error, cprofile_stats=None)
            if profile:
                fixture.cprofile_stats = pstats.Stats(SimpleNamespace(create_stats=dict, stats=profile))  # type: ignore[arg-type]
            result = Metadata(fixture, described["iterations"], described["options"])  # type: ignore[no-untyped-call]
            result.stats.data = described["data"]
            self.config._benchmarksession.benchmarks.append(result)

    def test_finished(self) -> Any:
        results = self.config._benchmarksession.benchmarks
        data = [
            (
                each.as_dict(stats=False) | {"iterations": each.iterations, "data": each.stats.data},
                each.has_error,
                each.cprofile_stats and each.cprofile_stats.stats,
            )
            for each in results
        ]
        results.clear()
        return data or None
