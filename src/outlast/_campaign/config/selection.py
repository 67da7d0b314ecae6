"""Which cells a glob of `--select` picks, and which fall to a shard."""

import fnmatch
import hashlib
import re
from collections.abc import Callable

from outlast._campaign.config.cells import Cell
from outlast._system.quantities import Shard


def falls_to(cell: Cell, shard: Shard) -> bool:
    """Whether the cell is this shard's. Its id alone decides, so that no cell moves when others come or go."""
    hashed = hashlib.blake2b(cell.id.encode(), digest_size=8).digest()
    return int.from_bytes(hashed) % shard.parts == shard.number - 1


def selector(glob: str) -> Callable[[Cell], bool]:
    """A test for the cells of this job, or with such an id or such axes."""
    matches, has_axes = _glob(glob), _by_axes(glob)
    return lambda cell: cell.job == glob or bool(matches(cell.id)) or has_axes(cell)


def may_select(glob: str, job: str) -> bool:
    """Whether the glob could pick a cell of this job, whatever its axes."""
    return fnmatch.fnmatchcase(job, re.sub(r"\*.*", "*", glob.partition("[")[0]))


def _glob(text: str) -> Callable[[str], object]:
    """A test for a glob in which only `*` and `?` are special."""
    return re.compile(fnmatch.translate(text.replace("[", "[[]"))).match


def _by_axes(text: str) -> Callable[[Cell], bool]:
    """A test for `JOB[AXIS=VALUE,...]`, with any of the cell's axes in any order. Job and values are globs."""
    if not (found := re.fullmatch(r"([^\[]*)\[ *(?:\*, *)?(\w+=.*?)(?:, *\*)?\]", text, re.DOTALL)):
        return lambda cell: False
    pairs = (pair.partition("=") for pair in re.split(r", *(?=\w+=)", found[2]))
    job, values = _glob(found[1]), [(axis, _glob(value)) for axis, _, value in pairs]

    def has_axes(cell: Cell) -> bool:
        if not job(cell.job):
            return False
        variables = cell.variables
        return all(axis in variables and fits(variables[axis]) for axis, fits in values)

    return has_axes
