"""What a shard says of itself in its JUnit file. pytest writes it, and `outlast merge --check` reads it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_PREFIX = "outlast.shard"


class ShardRecord(NamedTuple):
    number: int
    parts: int
    collection: str  # a digest of the whole suite's node ids
    split: str  # a digest of the part that each of them fell to
    tests: int  # in this part
    finished: int

    def __str__(self) -> str:
        return f"{self.number}/{self.parts}"

    def properties(self) -> dict[str, str]:
        return {_PREFIX: str(self)} | {
            f"{_PREFIX}.{name}": str(getattr(self, name)) for name in self._fields[2:]
        }

    @classmethod
    def read(cls, properties: Mapping[str, str]) -> "ShardRecord | None":
        """The record in a suite's properties, or None unless all of it is there."""
        collection, split, tests, finished = (
            properties.get(f"{_PREFIX}.{name}", "") for name in cls._fields[2:]
        )
        numbers = re.fullmatch(
            "/".join(["([0-9]{1,9})"] * 4), f"{properties.get(_PREFIX)}/{tests}/{finished}"
        )
        if not (numbers and collection and split and 1 <= int(numbers[1]) <= int(numbers[2])):
            return None
        return cls(int(numbers[1]), int(numbers[2]), collection, split, int(tests), int(finished))
