"""Failures that have one cause, taken together."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from outlast._ledger.history import Failure
from outlast._report.suite.errors import in_common
from outlast._report.suite.trends import Standing
from outlast._system.grouping import grouped_by


@dataclass
class Problem:
    failures: list[Standing]

    @cached_property
    def reason(self) -> str:
        """A heading that is true of all its failures."""
        return in_common([each.result.reason or each.result.state for each in self.failures])

    @property
    def example(self) -> Failure | None:
        texts = (each.run.failures.get(each.result.last.sequence) for each in self.failures)
        return next(filter(None, texts), None)

    @property
    def new(self) -> int:
        return sum(each.is_new for each in self.failures)

    def own_reason(self, failure: Standing) -> str:
        """A failure's message, unless the heading has said it all."""
        return "" if failure.result.reason == self.reason else failure.result.reason


def problems(failures: Iterable[Standing]) -> list[Problem]:
    """Groups failures by cause. Groups with a new failure come first, and then the largest."""
    new_first = sorted(failures, key=lambda each: not each.is_new)
    groups = grouped_by(new_first, lambda each: (each.result.state, each.run.error(each.result).cause))
    return sorted(map(Problem, groups.values()), key=lambda each: (not each.new, -len(each.failures)))
