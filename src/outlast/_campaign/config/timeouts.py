"""Time limits that name a variable."""

import os
from collections import ChainMap
from collections.abc import Sequence

from msgspec.structs import replace

from outlast._campaign.config.cells import Cell
from outlast._campaign.config.parse import Mistake
from outlast._campaign.config.spec import Job, Timeout
from outlast._campaign.config.templates import check_template, fill
from outlast._system.quantities import parse_duration


def fill_timeouts(key: str, job: Job, cells: Sequence[Cell]) -> None:
    """Give each cell the limits that its variables name."""
    limits = {"timeout": job.timeout, "build_timeout": job.build_timeout}
    limits |= {f"ladder[{index}].timeout": rung.timeout for index, rung in enumerate(job.ladder)}
    if not (
        templates := {name: limit.template for name, limit in limits.items() if limit and limit.template}
    ):
        return
    variants: dict[tuple[object, ...], Job] = {}
    for cell, spec in [(cell, cell.spec) for cell in cells]:
        variables = ChainMap(cell.variables, os.environ)
        for name, template in templates.items():
            check_template(f"{key}.{name}", template, variables)
            try:
                limits[name] = Timeout(parse_duration(fill(template, variables)))
            except ValueError as error:
                raise Mistake(f"{key}.{name}", f"for {cell.id}: {error}") from None
        if (shape := (id(spec), *limits.values())) not in variants:
            timeout, build_timeout, *of_rungs = limits.values()
            ladder = [replace(rung, timeout=limit) for rung, limit in zip(job.ladder, of_rungs, strict=True)]
            variants[shape] = replace(spec, timeout=timeout, build_timeout=build_timeout, ladder=ladder)
        cell.spec = variants[shape]
