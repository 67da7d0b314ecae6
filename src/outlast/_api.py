"""Reading a campaign's results from Python. Every process of outlast's imports this, so it imports next to nothing."""

import importlib
import os
from collections.abc import Sequence
from typing import Any, NoReturn


class Record(dict[str, Any]):
    """One run. It cannot be changed, and is a `dict` because pandas and polars take nothing else as it is."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a record is read-only; dict(record) makes a copy")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (dict(self),)


class Results:
    """A campaign's results, as they were when `load` read them."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records

    def records(self) -> list[Record]:
        """A row for each finished repeat of today's commands, at whatever commit. All have the same keys."""
        return list(self._records)


def load(
    file: str | os.PathLike[str] = "outlast.toml", state: str | os.PathLike[str] | None = None
) -> Results:
    """Read the ledger of a campaign. It writes nothing, and works while a sweep runs.

    `state` is as in `--state`. Raises `ValueError` for a bad campaign file, or a ledger that cannot be read.
    """
    # By name: to the import contracts, an import here would be one by every module that reads `__version__`.
    rows = importlib.import_module("outlast._report.campaign.records").read(file, state)
    return Results([Record(row) for row in rows])
