"""A loaded campaign: its file checked, its cells expanded, joined and placed on partitions."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from outlast._campaign.config import nodes, rules
from outlast._campaign.config.cells import Cell, expand, expand_listed, join, name_tables
from outlast._campaign.config.defaults import add_service_metrics, apply_defaults
from outlast._campaign.config.environments import Environments
from outlast._campaign.config.expectations import apply_expectations
from outlast._campaign.config.folder import DEFAULT_NAME, StateFolder
from outlast._campaign.config.job import Job, is_lister, listed_job, variable_suffix
from outlast._campaign.config.listers import add_listers
from outlast._campaign.config.parse import Mistake, mistakes_in, nearest, read_site, read_spec
from outlast._campaign.config.selection import may_select, selector
from outlast._campaign.config.spec import SCHEDULERS, Partition, Site
from outlast._campaign.config.templates import check_template, fill, fill_timeouts, names_in
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Listing, commits_of
from outlast._system.errors import BadInput

_ALWAYS_SET = (
    "OUTLAST_CELL OUTLAST_STAGE OUTLAST_OUTPUT OUTLAST_TMP OUTLAST_REPEAT OUTLAST_RUNG OUTLAST_PYTHON"
)


class Campaign:
    def __init__(self, file: Path, state: Path | None = None) -> None:
        self.file = file
        self.home = Path(os.path.realpath(file.parent))
        self.folder = StateFolder(Path(os.path.realpath(state)) if state else self.home / DEFAULT_NAME)
        for path in (self.home / file.name, self.folder.root):
            if re.search("[\ud800-\udfff]", str(path)):
                raise BadInput(f"{path}: the path is not UTF-8, which the ledger and JSON require; rename it")
        if self.folder.root.exists() and not self.folder.root.is_dir():
            raise BadInput(f"{self.folder.root} is not a folder, so it cannot hold the campaign's state")
        with mistakes_in(self.file):
            self.spec, document = read_spec(file)
            rules.check_site(self.spec)
            site_file, site = _read_site()
            self.partitions = {"local": Partition()} | self.spec.partitions | site.partitions
            self._environments = Environments(self.spec.environments | site.environments, self.partitions)
            for name, job in self.spec.jobs.items():
                apply_defaults(job, name, self.spec, document)
                name_tables(job)
                add_service_metrics(job)
                self._environments.add_axis(f"jobs.{name}", job)
            self._order = add_listers(self.spec, rules.check(self.spec))
        self._files = [(str(file), self.spec), (site_file, site)]
        for name, own in self._files:
            self._environments.check_offers(name, own.partitions)
        self._depths = {name: depth for depth, name in enumerate(self._order)}
        self.needed_jobs = {need.job for job in self.spec.jobs.values() for need in job.needed}
        self.read_from(self.folder)

    def read_from(self, folder: StateFolder) -> None:
        """Use this state folder, and make the cells from the listings in its ledger."""
        self.folder = folder
        listings: dict[str, Listing] = {}
        if any(map(is_lister, self._order)):
            with self.read_ledger() as ledger:
                listings = ledger.listings()
        self.expand(listings)

    def read_ledger(self) -> contextlib.closing[Reader]:
        return contextlib.closing(Reader.open(self.folder.ledger))

    def expand(self, listings: Mapping[str, Listing]) -> None:
        """Make the cells from these listings. Whatever holds the old ones, or their fingerprints, is out of date."""
        self._values: dict[Cell, str] = {}  # by lister; empty if it has never listed
        by_job: dict[str, list[Cell]] = {}
        with mistakes_in(self.file):
            for name in self._order:
                cells = by_job[name] = self._cells_of(name, by_job, listings)
                for need in self.spec.jobs[name].needed:
                    join(cells, need, by_job, listed=bool(self.spec.jobs[need.job].listed_axes))
        self.cells = [cell for name in self.spec.jobs for cell in by_job[name]]
        for index, cell in enumerate(self.cells):
            cell.index = index
        self.needs_first = [cell for name in self._order for cell in by_job[name]]
        unlisted = {listed_job(each.job) for each in self.listers if not self.has_listed(each)}
        self.idle_entries = apply_expectations(self._files, self.cells, unlisted)  # warnings about them
        # Whether a cell may ever be skipped for the sake of its needs.
        self.needs_may_skip = any(
            cell.unavailable or cell.expected or (cell.spec.build and cell.spec.skip_exit)
            for cell in self.cells
            if cell.job in self.needed_jobs
        )

    def _cells_of(
        self, name: str, by_job: Mapping[str, list[Cell]], listings: Mapping[str, Listing]
    ) -> list[Cell]:
        job, key = self.spec.jobs[name], f"jobs.{listed_job(name)}"
        if axis := next(iter(job.listed_axes), None):
            own = {each: self._lines(each, listings) for each in by_job[f"{name}.{axis}"]}
            lines = {each: own[each].split("\n") for each in own if own[each] and not each.unavailable}
            cells = nodes.expand(name, job, lines) if job.each_node else expand_listed(name, job, lines)
            self._values |= own
        else:
            cells = expand(name, job)
        self._place(key, job, cells)
        self._check_places(key, job, cells)
        if job.environments:
            cells = self._environments.apply(cells)
        if self.spec.jobs[listed_job(name)].each_node:
            nodes.place(cells, self.partitions)
        fill_timeouts(key, job, cells)
        return cells

    @property
    def listers(self) -> Collection[Cell]:
        return self._values.keys()

    def listing_id(self, lister: Cell) -> str:
        return f"{self.file.name} {lister.id}"

    def has_listed(self, lister: Cell) -> bool:
        return bool(self._values[lister])

    def is_expanded_from(self, listings: Mapping[str, Listing]) -> bool:
        return all(self._lines(lister, listings) == lines for lister, lines in self._values.items())

    def _lines(self, lister: Cell, listings: Mapping[str, Listing]) -> str:
        return listing.lines if (listing := listings.get(self.listing_id(lister))) else ""

    def is_local(self, partition: str) -> bool:
        return self.partitions[partition].scheduler == "local"

    def follows(self, revision: str) -> bool:
        """Whether the revision has a commit for the source and for each companion of today's file, and no other."""
        source = self.spec.source
        return commits_of(revision).keys() == ({"", *source.companions} if source else set())

    def matching(self, globs: Sequence[str]) -> list[Cell]:
        """The cells that `--select` picks, in file order, and their listers. With no globs, all."""
        picked: set[Cell] = set()
        for glob in globs:
            found = list(filter(selector(glob), self.cells))
            found += dict.fromkeys(cell.lister for cell in found if cell.lister)
            # What a lister has yet to list may match too.
            unlisted = (each for each in self.listers if not self.has_listed(each))
            found += [each for each in unlisted if may_select(glob, listed_job(each.job))]
            if not found:
                known = [cell.id for cell in self.cells] if "[" in glob else self.spec.jobs
                raise BadInput(f"no cell of {self.file} matches `{glob}`{nearest(glob, known)}")
            picked.update(found)
        return [cell for cell in self.cells if cell in picked] if globs else self.cells

    def one(self, name: str) -> Cell:
        """The cell with this id, or the only one that it matches as a glob."""
        found = [cell for cell in self.cells if cell.id == name] or self.matching([name])
        found = [cell for cell in found if not cell.is_lister] or found
        # Of cells with different axes, the one that has no others than those named.
        found = [cell for cell in found if all(f"{axis}=" in name for axis in cell.params)] or found
        if len(found) > 1:
            raise BadInput(f"`{name}` matches {len(found)} cells, such as {found[0].id}; name one")
        return found[0]

    def with_needs(self, cells: Collection[Cell]) -> list[Cell]:
        """These cells and all that they need, each after its needs."""
        if len(cells) == len(self.cells):
            return self.needs_first
        found, seen = list(cells), set()
        for cell in found:  # it grows meanwhile
            for group in cell.needs:
                if group not in seen:
                    seen.add(group)
                    found += group.cells
        return sorted(set(found), key=lambda cell: (self._depths[cell.job], cell.index))

    def connected(self, jobs: Iterable[str]) -> set[str]:
        """These jobs, and all that `needs` joins to them in either direction."""
        neighbours = defaultdict(list)
        for name, job in self.spec.jobs.items():
            for need in job.needed:
                neighbours[name].append(need.job)
                neighbours[need.job].append(name)
        found = list(jobs)
        for name in found:
            found += neighbours.pop(name, ())
        return set(found)

    def check_variables(self, cells: Iterable[Cell]) -> None:
        """Refuse a `$name` that will have no value. Only commands that run cells need the environment."""
        shapes = {
            (id(cell.spec), cell.partition, cell.build_partition, *cell.variables): cell
            for cell in cells
            if not cell.unavailable
        }
        with mistakes_in(self.file):
            for cell in shapes.values():
                known = {*os.environ, *cell.variables, *self._own_variables(cell.spec)}
                for key, env in cell.spec.envs.items():
                    for name, value in env.items():
                        check_template(f"jobs.{cell.job}.{key}.{name}", value.text, known)
                for key, text in self._other_templates(cell):
                    check_template(key, text, known.union(cell.spec.env))

    def inherited(self, cell: Cell) -> set[str]:
        """The variables that the keys of the cell's job take from outlast's own environment."""
        job = cell.spec
        names = {name for env in job.envs.values() for each in env.values() for name in names_in(each.text)}
        for _, text in self._other_templates(cell):
            names |= names_in(text) - job.env.keys()
        # `include` may leave some cells without an axis, and those take the environment's.
        always = {axis for axis in job.matrix or job.axes if all(axis in extra for extra in job.include)}
        for values in self.spec.jobs[cell.job].written_axes.values():
            always |= set.intersection(*(set(each.fields or ()) for each in values))
        return names.difference(self._own_variables(job), always)

    def _own_variables(self, job: Job) -> Iterator[str]:
        yield from _ALWAYS_SET.split()
        yield from (f"OUTLAST_STAGE_{variable_suffix(need.job)}" for need in job.needed)
        if self.spec.source:
            for suffix in ("", *(f"_{variable_suffix(name)}" for name in self.spec.source.companions)):
                yield from (f"OUTLAST_COMMIT{suffix}", f"OUTLAST_CHECKOUT{suffix}")

    def _other_templates(self, cell: Cell) -> Iterator[tuple[str, str]]:
        job = cell.spec
        yield f"jobs.{cell.job}.workdir", job.workdir
        for command, partition, key in (
            (job.run, cell.partition, "options"),
            (job.build, cell.build_partition, "build_options"),
        ):
            if command and not self.is_local(partition):
                for text in self.partitions[partition].options:
                    yield f"partitions.{partition}.options", text
            yield from ((f"jobs.{cell.job}.{key}", text) for text in getattr(job, key))

    def _place(self, key: str, job: Job, cells: Sequence[Cell]) -> None:
        for attribute in ("partition", "build_partition"):
            text = name = getattr(job, attribute)
            if text == "local":
                continue
            outside = {each: os.environ[each] for each in names_in(text) & os.environ.keys()}
            for cell in cells:
                if "$" in text:
                    variables = outside | cell.variables
                    check_template(f"{key}.{attribute}", text, variables)
                    name = fill(text, variables)
                if name not in self.partitions:
                    hint = f"{nearest(name, self.partitions)} (--site adds a site's)"
                    raise Mistake(f"{key}.{attribute}", f"unknown partition `{name}`{hint}")
                setattr(cell, attribute, name)

    def _check_places(self, key: str, job: Job, cells: Sequence[Cell]) -> None:
        for name in {cell.partition for cell in cells}:
            if job.idle is not None and not self.is_local(name):
                cause = f"watches only this machine, and partitions.{name} is elsewhere"
                raise Mistake(f"{key}.idle", f"{cause}; use `exclusive` there")
            if job.each_node and SCHEDULERS[self.partitions[name].scheduler].has_hosts:
                raise Mistake(f"{key}.each_node", f"is for Slurm or this machine; partitions.{name} uses ssh")
        builds = [cell for cell in cells if not cell.is_lister] if job.build else []
        for name in {cell.build_partition for cell in builds} | {cell.main_partition for cell in builds}:
            if self.partitions[name].folder:
                cause = f"partitions.{name}, which has `folder`, has none"
                raise Mistake(f"{key}.build", f"needs a scratch folder that lasts, and {cause}")
        for name in {cell.main_partition for cell in cells}:
            resources = self.partitions[name].resources
            for resource, amount in job.uses.items():
                if resource not in resources:
                    cause = f"partitions.{name}.resources has no `{resource}`{nearest(resource, resources)}"
                    raise Mistake(f"{key}.uses.{resource}", cause)
                if amount > resources[resource]:
                    raise Mistake(f"{key}.uses.{resource}", f"is more than partitions.{name}.resources holds")


def _read_site() -> tuple[str, Site]:
    """The site file's name and contents. Without one, both are empty."""
    if not (file := os.environ.get("OUTLAST_SITE")):
        return "", Site()
    with mistakes_in(file):
        rules.check_site(site := read_site(Path(file)))
    return file, site
