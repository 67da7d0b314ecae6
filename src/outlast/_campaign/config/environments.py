"""A job's `environments`: which of the site's it gets, and what each adds to its commands."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from outlast._campaign.config.cells import Cell
from outlast._campaign.config.job import ENVIRONMENT, Job
from outlast._campaign.config.parse import Mistake, nearest
from outlast._campaign.config.spec import Environment, Partition
from outlast._campaign.config.templates import with_env
from outlast._campaign.config.values import AxisValue, Value, Values, listed
from outlast._system.errors import BadInput


class Environments:
    def __init__(self, defined: Mapping[str, Environment], partitions: Mapping[str, Partition]) -> None:
        self._defined, self._partitions = defined, partitions

    def check_offers(self, file: str, own: Mapping[str, Partition]) -> None:
        """Refuse a partition of this file that is in use, and offers an environment which nobody defines."""
        for name, partition in own.items():
            for offered in partition.environments or ():
                if offered not in self._defined and self._partitions[name] is partition:
                    cause = f"unknown environment `{offered}`{nearest(offered, self._defined)}"
                    raise BadInput(f"{file}: partitions.{name}.environments: {cause}")

    def add_axis(self, key: str, job: Job) -> None:
        """Make the axis. A request that nothing meets is a value itself, so that its cells show as skipped."""
        if not job.environments:
            return
        if ENVIRONMENT in job.matrix:
            raise Mistake(f"{key}.environments", f"makes the axis `{ENVIRONMENT}`, which the job has already")
        for request in job.environments:
            if len(words := request.split()) != 1 and not (words and _is_by_feature(request)):
                cause = f'{request!r} is neither a name nor features, such as "+mpi -cuda"'
                raise Mistake(f"{key}.environments", cause)
        names = (name for request in job.environments for name in self._meeting(request) or [request])
        values = [AxisValue(name) for name in dict.fromkeys(names)]
        if job.matrix or not job.include:
            job.matrix = {ENVIRONMENT: values, **job.matrix}
        job.include = [
            {ENVIRONMENT: value, **extra}
            for extra in job.include
            for value in ([extra[ENVIRONMENT]] if ENVIRONMENT in extra else values)
        ]

    def apply(self, cells: Sequence[Cell]) -> list[Cell]:
        """Put one job's cells into their environments. Returns those that stay.

        A cell that its partition cannot serve stays, to be skipped, if it was asked for by name or if no other
        environment meets its request there.
        """
        variants: dict[str, Job] = {}
        kept = []
        for cell in cells:
            job, name = cell.spec, cell.params[ENVIRONMENT].text
            if name not in self._defined:
                cell.unavailable = self._why_not(name)
            elif partition := self._lacking(cell, name):
                cell.unavailable = f"partition {partition} does not offer the environment {name}"
                requests = [met for each in job.environments if name in (met := self._meeting(each))]
                if requests and all(any(not self._lacking(cell, it) for it in met) for met in requests):
                    continue
            else:
                if name not in variants:
                    variants[name] = _inside(self._defined[name], job)
                cell.spec = variants[name]
            kept.append(cell)
        return kept

    def _meeting(self, request: str) -> list[str]:
        if request == "*":
            return list(self._defined)
        if not _is_by_feature(request):
            return [request] if request in self._defined else []
        wishes = [(word[1:], word[0] == "+") for word in request.split()]
        return [
            name
            for name, environment in self._defined.items()
            if all((feature in environment.features) == wanted for feature, wanted in wishes)
        ]

    def _lacking(self, cell: Cell, name: str) -> str | None:
        """A partition that the cell uses, and that does not offer this environment."""
        if cell.is_lister and cell.spec.each_node:  # it asks about the nodes, and needs no environment itself
            used = [cell.partition]
        else:
            stages = ((cell.spec.run, cell.partition), (cell.spec.build, cell.build_partition))
            used = [partition for command, partition in stages if command]
        for partition in used:
            if (offered := self._partitions[partition].environments) is not None and name not in offered:
                return partition
        return None

    def _why_not(self, request: str) -> str:
        if not self._defined:
            return "no environment is defined (--site adds a site's)"
        if not _is_by_feature(request):
            return f"there is no environment `{request}`{nearest(request, self._defined)}"
        features = dict.fromkeys(each for own in self._defined.values() for each in own.features)
        return f"no environment is {request}; their features are: {', '.join(features) or 'none'}"


def _inside(environment: Environment, job: Job) -> Job:
    def on_top(env: Values) -> Values:
        return {name: Value(with_env(value.text, environment.env)) for name, value in env.items()}

    return replace(
        job,
        prepare=[*listed(environment.prepare), *listed(job.prepare)],
        env={**environment.env, **on_top(job.env)},
        ladder=[replace(rung, env=on_top(rung.env)) for rung in job.ladder],
    )


def _is_by_feature(request: str) -> bool:
    return all(word[0] in "+-" for word in request.split())
