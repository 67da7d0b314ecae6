"""Failures that have one cause, taken together."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from outlast._ledger.history import Failure
from outlast._report.suite.trends import Standing

# What differs between tests that meet the same trouble: paths, addresses and numbers.
_PARTICULARS = re.compile(r"(?<![\w.])/[^\s'\"]+|\b0x[0-9a-fA-F]+|\d+(?:\.\d+)?")
_ASSERTION = re.compile(r"assert\b|AssertionError|Failed\b")


class Problem(NamedTuple):
    failures: list[Standing]

    @property
    def reason(self) -> str:
        return self.failures[0].result.reason or self.failures[0].result.state

    @property
    def example(self) -> Failure | None:
        return next(filter(None, map(_text, self.failures)), None)

    @property
    def new(self) -> int:
        return sum(each.is_new for each in self.failures)


def problems(failures: Iterable[Standing]) -> list[Problem]:
    """Groups failures by cause. Groups with a new failure come first, and then the largest."""
    groups: dict[Hashable, list[Standing]] = defaultdict(list)
    for failure in failures:
        groups[failure.result.state, _cause(failure)].append(failure)
    return sorted(map(Problem, groups.values()), key=lambda each: (not each.new, -len(each.failures)))


def _text(failure: Standing) -> Failure | None:
    return failure.run.failures.get(failure.result.last.sequence)


def _cause(failure: Standing) -> Hashable:
    """A key that is equal for failures of one cause. Assertions may read alike by chance, so they go by line."""
    reason, text = failure.result.reason, _text(failure)
    if _ASSERTION.match(reason):
        return (text and text.place) or reason
    return _PARTICULARS.sub("#", reason)
