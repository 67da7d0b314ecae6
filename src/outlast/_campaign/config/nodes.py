"""Jobs with `each_node`. Their axis `node` is listed as any other, by a command that depends on the partition."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from outlast._campaign.config.cells import Cell, expand_listed
from outlast._campaign.config.job import NODE, Job, Listed
from outlast._campaign.config.spec import Partition
from outlast._campaign.config.templates import names_in
from outlast._campaign.config.values import Value

OPTIONS = "SBATCH_OPTIONS"  # the variable in which the command for Slurm gets them, one a line

_ON_SLURM = Listed(command='exec "$OUTLAST_PYTHON" -P -m outlast._campaign.backends.slurm.nodes')


def place(cells: Sequence[Cell], partitions: Mapping[str, Partition]) -> None:
    """Of one job's cells, have those on Slurm ask for their node or, if they are listers, ask Slurm for the nodes."""
    variants: dict[tuple[int, str], Job] = {}
    for cell, job in [(cell, cell.spec) for cell in cells]:
        if (key := (id(job), cell.partition)) not in variants:
            variants[key] = _on_partition(job, partitions[cell.partition], is_lister=cell.is_lister)
        cell.spec = variants[key]


def _on_partition(job: Job, partition: Partition, *, is_lister: bool) -> Job:
    is_local = partition.scheduler == "local"
    if not is_lister:
        return job if is_local else replace(job, options=[*job.options, "--nodes=1", f"--nodelist=${NODE}"])
    if is_local:
        return replace(job, prepare=[], options=[], env={})
    options = [each for each in (*partition.options, *job.options) if _is_known_to_lister(each)]
    env = {OPTIONS: Value("\n".join(options))}
    return replace(job, build=_ON_SLURM.script, prepare=[], options=[], env=env)


def _is_known_to_lister(template: str) -> bool:
    return not any(name == NODE or name.startswith("OUTLAST_") for name in names_in(template))


def expand(name: str, job: Job, lines: Mapping[Cell, Sequence[str]]) -> list[Cell]:
    """The cells of a job with `each_node`. A line is a node's name and, after a tab, why it is out of use."""
    troubles = {lister: dict(line.partition("\t")[::2] for line in own) for lister, own in lines.items()}
    cells = expand_listed(name, job, {lister: list(own) for lister, own in troubles.items()})
    for cell in cells:
        if cell.lister and (trouble := troubles[cell.lister][node := cell.params[NODE].text]):
            cell.unavailable = f"{node} is {trouble}"
    return cells
