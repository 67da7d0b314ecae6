"""Expanding jobs into cells, and joining each cell to those that it needs."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from outlast._campaign.config.job import ENVIRONMENT, Job, Need, is_lister
from outlast._campaign.config.parse import Mistake, nearest
from outlast._campaign.config.spec import ExpectedFailure
from outlast._campaign.config.values import Value, Values, texts
from outlast._ledger.campaign.rows import Stage
from outlast._system.grouping import grouped_by

Axes = dict[str, dict[str, str | bool | int | float]]


class Cell(Struct, eq=False):
    """One combination of the values of a job's axes."""

    id: str
    job: str
    spec: Job  # the job, with what its environment, variables and references change
    params: Values
    index: int = 0  # its place in the file's order
    partition: str = "local"
    build_partition: str = "local"
    needs: tuple["Group", ...] = ()
    lister: "Cell | None" = None  # the cell whose command gave one of its values
    unavailable: str | None = None  # why it cannot run at this site, and is skipped
    expected: ExpectedFailure | None = None

    def __repr__(self) -> str:
        return self.id

    @property
    def is_lister(self) -> bool:
        return is_lister(self.job)

    @property
    def main_stage(self) -> Stage:
        """The stage whose passes are the cell's."""
        return Stage.RUN if self.spec.run else Stage.BUILD

    @property
    def main_partition(self) -> str:
        return self.partition if self.spec.run else self.build_partition

    @property
    def texts(self) -> dict[str, str]:
        return texts(self.params)

    @property
    def variables(self) -> dict[str, str]:
        """The axes, and the fields of those values that are tables."""
        return texts(_with_fields(self.params))

    @property
    def plain_params(self) -> dict[str, str | bool | int | float]:
        return {axis: value.plain for axis, value in self.params.items()}


class Group(Struct, eq=False):
    """The cells of one job that some cells need. They share it, so that joins take linear time."""

    job: str
    cells: Sequence[Cell]


def axes_of(cells: Iterable[Cell]) -> Axes:
    """Each axis with its values, in the order written: the text of each, and the plain value."""
    found: Axes = {}
    for cell in cells:
        for axis, value in cell.params.items():
            found.setdefault(axis, {})[value.text] = value.plain
    return found


def name_tables(job: Job) -> None:
    """Call each value that is a table by its field of the axis's own name, where it has one."""
    matches = [*job.exclude, *(need.where for need in job.needed)]
    for axis, value in job.written_values + [pair for match in matches for pair in match.items()]:
        if value.fields and (name := value.fields.get(axis)):
            value.text, value.plain = name.text, name.plain


def _with_fields(params: Values) -> Values:
    fields = {name: each for value in params.values() if value.fields for name, each in value.fields.items()}
    return {**params, **fields} if fields else params


def expand(name: str, job: Job) -> list[Cell]:
    cells: dict[str, Cell] = {}
    for params in itertools.chain(_not_excluded(job, _product(job)), job.include):
        cell = _cell(name, job, params)
        if cells.setdefault(cell.id, cell) is not cell:
            key = "include" if any(params is extra for extra in job.include) else "matrix"
            raise Mistake(f"jobs.{name}.{key}", f"duplicate cell {cell.id}")
    if not cells:
        raise Mistake(f"jobs.{name}.exclude", "leaves no cells")
    return list(cells.values())


def expand_listed(name: str, job: Job, values: Mapping[Cell, Sequence[str]]) -> list[Cell]:
    """The cells of a job whose listed axis has these values, by lister. There may be none yet."""
    (listed,) = job.listed_axes
    cells: dict[str, Cell] = {}
    for lister, own in values.items():
        rows = (
            {axis: Value(text) if axis == listed else lister.params[axis] for axis in job.matrix}
            for text in own
        )
        for params in _not_excluded(job, rows):
            cell = _cell(name, job, params)
            cells.setdefault(cell.id, cell).lister = lister
    for params in job.include:
        cells.setdefault((cell := _cell(name, job, params)).id, cell)
    return list(cells.values())


def _cell(name: str, job: Job, params: Values) -> Cell:
    pairs = ",".join([f"{axis}={params[axis].text}" for axis in sorted(params)])
    return Cell(f"{name}[{pairs}]" if pairs else name, name, job, params)


def _product(job: Job) -> Iterator[Values]:
    if job.matrix or not job.include:
        for values in itertools.product(*job.written_axes.values()):
            yield dict(zip(job.matrix, values, strict=True))


def _not_excluded(job: Job, rows: Iterator[Values]) -> Iterator[Values]:
    excluded: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
    for match in job.exclude:
        axes = tuple(sorted(match))
        excluded[axes].add(_key(match, axes))
    if not excluded:
        return rows

    def is_excluded(row: Values) -> bool:
        return any(row.keys() >= set(axes) and _key(row, axes) in keys for axes, keys in excluded.items())

    return (row for row in rows if not is_excluded(_with_fields(row)))


def _key(params: Values, axes: Sequence[str]) -> tuple[str, ...]:
    return tuple([params[axis].text for axis in axes])


def join(cells: Sequence[Cell], need: Need, by_job: Mapping[str, Sequence[Cell]], *, listed: bool) -> None:
    """Give each of `cells`, which are one job's, its group of `need.job`.

    If that job is `listed`, the group may be empty. The need of its lister then stands in for it.
    """
    if not cells:
        return
    key = f"jobs.{cells[0].job}.needs"
    known = dict.fromkeys(axis for cell in by_job[need.job] for axis in cell.params)
    for axis in need.where:
        if axis not in known and not listed:
            raise Mistake(key, f"`{need.job}` has no axis `{axis}`{nearest(axis, known)}")
    candidates = _Candidates(by_job[need.job], need.where)
    joined = [axis for axis in known if axis not in need.where]
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], Group] = {}
    for cell in cells:
        if cell.unavailable:
            continue
        shared = tuple([axis for axis in joined if axis in cell.params])
        values = _key(cell.params, shared)
        if (group := groups.get((shared, values))) is None:
            group = groups[shared, values] = Group(need.job, candidates.agreeing(cell.params, shared))
        if group.cells or listed:
            cell.needs += (group,)
        elif cell.spec.environments and candidates.agreeing(
            cell.params, [it for it in shared if it != ENVIRONMENT]
        ):
            # Which environments a job gets differs from site to site, so this is no mistake in the file.
            cell.unavailable = f"it needs `{need.job}`, which has no cell in this environment"
        else:
            raise Mistake(key, f"no cell of `{need.job}` matches {cell.id}")


class _Candidates:
    """A job's cells, indexed by whichever axes are asked for. `include` may give them different axes."""

    def __init__(self, cells: Sequence[Cell], where: Values) -> None:
        self._indexes: dict[tuple[frozenset[str], tuple[str, ...]], dict[tuple[str, ...], list[Cell]]] = {}
        for axis, value in where.items():
            cells = [cell for cell in cells if axis in cell.params and cell.params[axis].text == value.text]
        self._by_axes = grouped_by(cells, lambda cell: frozenset(cell.params))

    def agreeing(self, params: Values, axes: Sequence[str]) -> list[Cell]:
        found: list[Cell] = []
        for own, cells in self._by_axes.items():
            shared = tuple([axis for axis in axes if axis in own])
            if (index := self._indexes.get((own, shared))) is None:
                index = self._indexes[own, shared] = defaultdict(list)
                for cell in cells:
                    index[_key(cell.params, shared)].append(cell)
            found += index.get(_key(params, shared), ())
        return found
