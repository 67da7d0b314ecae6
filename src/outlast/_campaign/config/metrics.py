"""A job's metrics as types: where each is found, its bounds, and which way is better."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from outlast._campaign.config.values import Number, Script, Table, doc

# What every run measures, with its unit. These are metrics that need no pattern.
BUILT_IN = {"wall_time": "s", "cpu_time": "s", "peak_memory": "bytes"}
PEER_KEYS = ("node", "host", "rank")  # values of `by` whose keys should all measure alike
THRESHOLD = 0.05
BOUND_KEYS = ("reference", "lower", "upper", "min", "max")
Pick = Literal["first", "last", "least", "greatest", "median"]

TIME_UNIT = re.compile(r"[nuµμm]?s(ecs?)?|(nano|micro|milli)?seconds?|min(utes?)?")
RATE_UNIT = re.compile(r".*/ ?s(ec|econd)?")
SIZE_UNIT = re.compile(r"bytes?|[kKMGT]?i?B")


class Metric(Table):
    """A number to take from each run. One named wall_time, cpu_time or peak_memory needs no pattern or file."""

    pattern: Annotated[
        str | None, doc("A regular expression: the first group of its last match is the value.")
    ] = None
    by: Annotated[
        Script | None,
        doc("A named group of the pattern. Each text that it matches has a `value` of its own."),
    ] = None
    pick: Annotated[Pick | None, doc("Which of several matches counts.")] = None
    file: Annotated[Script | None, doc("A file in $OUTLAST_OUTPUT that holds the value.")] = None
    key: Annotated[Script | None, doc("A path in that file, such as a.b. A benchmark tool's needs none.")] = (
        None
    )
    benchmark: Annotated[Script | None, doc("Of those in a benchmark tool's file, only this one.")] = None
    decimal: Annotated[Literal[".", ","] | None, doc("The decimal mark in what the pattern matches.")] = None
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    threshold: Annotated[Number | None, doc("The least change that matters: 0.05 by default.")] = None
    reference: Number | None = None
    lower: Annotated[Number | None, doc("A fraction of the reference: -0.1 allows 10% less.")] = None
    upper: Annotated[Number | None, doc("A fraction of the reference: 0.1 allows 10% more.")] = None
    min: Annotated[Number | None, doc("The least value that passes.")] = None
    max: Annotated[Number | None, doc("The greatest value that passes.")] = None
    judge: Annotated[Literal["each", "median"], doc("What must be within the bounds.")] = "each"

    @property
    def names_benchmarks(self) -> bool:
        """Whether it takes every benchmark in a tool's file, each under its own name."""
        return bool(self.file) and not (self.key or self.benchmark)

    @property
    def has_keys(self) -> bool:
        """Whether it gives several values, each named `NAME:KEY`."""
        return bool(self.by) or self.names_benchmarks

    @property
    def for_keys(self) -> Mapping[str, "Metric"]:
        """The metric as it judges those keys that have references of their own."""
        return {}

    @property
    def bounded(self) -> bool:
        return self.bounds != (-math.inf, math.inf) or any(each.bounded for each in self.for_keys.values())

    @property
    def minds_every_match(self) -> bool:
        """Whether a match of its pattern that is not the last must be within the bounds too."""
        return self.pattern is not None and self.pick is None and self.bounded

    @property
    def matters(self) -> float:
        return THRESHOLD if self.threshold is None else self.threshold

    @property
    def direction(self) -> Literal["higher", "lower"] | None:
        """Which way is better: as the file says, or as its one bound or its unit leaves no doubt of."""
        if self.better:
            return self.better
        has_floor, has_ceiling = map(math.isfinite, self.bounds)
        if has_floor != has_ceiling:
            return "higher" if has_floor else "lower"
        if TIME_UNIT.fullmatch(self.unit) or SIZE_UNIT.fullmatch(self.unit):
            return "lower"
        return "higher" if RATE_UNIT.fullmatch(self.unit) else None

    def is_worse(self, old: float, new: float) -> bool:
        return self.direction == ("lower" if new > old else "higher")

    @property
    def bounds(self) -> tuple[float, float]:
        least = -math.inf if self.min is None else float(self.min)
        most = math.inf if self.max is None else float(self.max)
        if self.reference is not None and self.lower is not None:
            least = max(least, self.reference + self.lower * abs(self.reference))
        if self.reference is not None and self.upper is not None:
            most = min(most, self.reference + self.upper * abs(self.reference))
        return least, most


class KeyedMetric(Metric):
    """A metric of which some keys have references of their own. No file holds one: `[[references]]` make it."""

    own: dict[str, Metric] = {}

    @property
    def for_keys(self) -> Mapping[str, Metric]:
        return self.own


class UndeclaredMetric(Metric):
    """A service's metric that the job has not named. It is recorded and shown, but not compared by default."""
